"""The torch networks, FLOP counting with fvcore, and model files."""

from sr_moo.blocks.dense.module import DenseBlock
from sr_moo.layers.muxout import MuxOut, TMuxOut
from sr_moo.networks.base import Network
from sr_moo.networks.flop_count import count_cost
from sr_moo.networks.model_file import load_model, save_model
from sr_moo.networks.network import SRNetwork, build_network

__all__ = [
    "DenseBlock",
    "MuxOut",
    "Network",
    "SRNetwork",
    "TMuxOut",
    "build_network",
    "count_cost",
    "load_model",
    "save_model",
]
