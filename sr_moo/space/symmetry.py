"""Group equivariance by weight tying: which architectures support it, and how many unique parameters remain.

`order` is the order of the symmetry group: 4 for rotations, 8 with reflections, and 16 with negation too.
"""

from collections.abc import Mapping

from sr_moo.blocks.registry import is_custom
from sr_moo.blocks.rules import BlockKind
from sr_moo.space.tails import TailStage
from sr_moo.utils.errors import InputError

SYMMETRY_ORDERS = (1, 4, 8, 16)


def _build_symmetry_error(subject: str, order: int, reason: str) -> InputError:
    return InputError(f"{subject} cannot have symmetry={order}: {reason}. Change it, or omit symmetry.")


def check_channel_counts(subject: str, order: int, channel_counts: Mapping[str, int]) -> None:
    """Require each of `channel_counts` to be a multiple of `order`, the dimension of the regular representation."""
    for description, count in channel_counts.items():
        if count % order:
            reason = f"it needs a multiple of {order} {description}, and has {count}"
            raise _build_symmetry_error(subject, order, reason)


def check_block_symmetry(block_config: BlockKind, order: int) -> None:
    """Raise `InputError` if `block_config` cannot be equivariant. A custom block is tested further when it is built.

    Two hooks of the configuration are optional: `asymmetry_reason` says why it never can be, and `get_channel_counts()`
    describes the counts that must be multiples of `order`, which by default are the output channels.
    """
    subject = f"The block {block_config.name}"
    asymmetry_reason = getattr(block_config, "asymmetry_reason", None)
    if asymmetry_reason is not None:
        raise _build_symmetry_error(subject, order, asymmetry_reason)
    if hasattr(block_config, "get_channel_counts"):
        check_channel_counts(subject, order, block_config.get_channel_counts())
    else:
        check_channel_counts(subject, order, {"output channels": block_config.out})


def check_tail_symmetry(tail: str, stages: list[TailStage], order: int) -> None:
    """Raise `InputError` if the `stages` of the tail named `tail` cannot be equivariant."""
    if any(stage.is_muxout for stage in stages):
        raise _build_symmetry_error(f"tail={tail}", order, "the circular shifts of MuxOut are directional")
    for stage in stages[:-1]:
        check_channel_counts(f"tail={tail}", order, {"channels after its pixel shuffle": stage.channels})


def count_unique_parameters(block_config: BlockKind, in_channels: int, scale: int, order: int) -> int:
    """Return the block's parameter count after weight tying. In a built-in block, each orbit has `order` elements."""
    parameter_count = block_config.cost(in_channels, scale).params
    if order == 1 or not is_custom(block_config):
        return parameter_count // order
    if not hasattr(block_config, "distinct"):
        reason = "its type was not created with sr_moo.ModuleBlocks"
        raise _build_symmetry_error(f"The block {block_config.name}", order, reason)
    return block_config.distinct(in_channels, order)


def count_unique_output_biases(last_stage: TailStage, order: int) -> int:
    """Return one bias per image channel and orbit of sub-pixel positions. Negation forces all biases to zero."""
    half_side = (last_stage.factor + 1) // 2
    orbit_counts = {4: (last_stage.factor**2 + 3) // 4, 8: half_side * (half_side + 1) // 2, 16: 0}
    return last_stage.channels * orbit_counts[order]
