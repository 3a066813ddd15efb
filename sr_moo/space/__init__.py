"""Block types, architectures, genomes and their closed-form costs. This package imports no torch."""

from sr_moo.blocks.cost import Cost
from sr_moo.blocks.custom import Blocks, kinds_of
from sr_moo.blocks.dense.config import DenseBlocks, DenseKind
from sr_moo.blocks.minimal.config import (
    GatedBlocks,
    GatedKind,
    PooledBlocks,
    PooledKind,
    RecursiveBlocks,
    RecursiveKind,
    SingleBlocks,
    SingleKind,
)
from sr_moo.blocks.modern.config import ModernBlocks, ModernKind
from sr_moo.blocks.rules import BlockKind, BlockType
from sr_moo.space.architecture import Architecture
from sr_moo.space.cost_constraints import Budget
from sr_moo.space.named import NAMED_ARCHITECTURES
from sr_moo.space.search_space import SPACES, SearchSpace
from sr_moo.space.upscalers import Model, Upscaler, parse_model

__all__ = [
    "NAMED_ARCHITECTURES",
    "SPACES",
    "Architecture",
    "BlockKind",
    "BlockType",
    "Blocks",
    "Budget",
    "Cost",
    "DenseBlocks",
    "DenseKind",
    "GatedBlocks",
    "GatedKind",
    "Model",
    "ModernBlocks",
    "ModernKind",
    "PooledBlocks",
    "PooledKind",
    "RecursiveBlocks",
    "RecursiveKind",
    "SearchSpace",
    "SingleBlocks",
    "SingleKind",
    "Upscaler",
    "kinds_of",
    "parse_model",
]
