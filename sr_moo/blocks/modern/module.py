"""The torch modules of the modern blocks, which preserve their width, accept any size and initialize their weights.

`grid` is the period of a block's pooling windows in pixels: the block is equivariant to shifts by its multiples.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.modern.config import ATTENTION_POOL_SIZE, MODULATION_POOL_SIZES, ModernKind
from sr_moo.blocks.width_adapter import build_with_width_adapter
from sr_moo.layers.convolution import apply_identity_init, build_conv
from sr_moo.layers.reparameterization import EdgeOrientedConv

_ATTENTION_GAIN = 8  # Without it, the features of pixels in [0, 1] stay in the linear region of the sigmoid.
_OUTPUT_DAMPING = 0.8  # Without it, the feature magnitude grows by 25% per modulation layer.


def _build_separable_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a blueprint separable convolution (BSConv): pointwise, then depthwise."""
    return nn.Sequential(
        apply_identity_init(build_conv(in_channels, out_channels, 1)),
        apply_identity_init(build_conv(out_channels, out_channels, 3, out_channels)),
    )


def _apply_pooled(layer: nn.Module, x: Tensor, pool_size: int, upsampling_mode: str) -> Tensor:
    """Max-pool `x` of shape (N, C, H, W) by `pool_size`, apply `layer`, and upsample back to (H, W).

    The window size is fixed, unlike in adaptive pooling, so that tiled and untiled inference agree.
    """
    if pool_size == 1:
        return layer(x)
    pooled = layer(functional.max_pool2d(x, pool_size, ceil_mode=True))
    upsampled = functional.interpolate(pooled, scale_factor=float(pool_size), mode=upsampling_mode)
    return upsampled[:, :, : x.shape[2], : x.shape[3]]


class PlainBlock(nn.Module):
    """Reparameterizable 3x3 convolutions with parameter-free attention, as in SPAN (Wan et al., 2024)."""

    grid = 1

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        convs = [EdgeOrientedConv(width) for _ in range(layer_count)]
        for conv in convs:
            apply_identity_init(conv.direct)
        self.convs = nn.ModuleList(convs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.convs[0](x)
        for conv in self.convs[1:]:
            residual = conv(residual.relu_())
        return (x + residual) * (torch.sigmoid(_ATTENTION_GAIN * residual) - 0.5)


class DistillationBlock(nn.Module):
    """Feature distillation with separable convolutions, then spatial attention, as in BSRN (Li et al., 2022)."""

    grid = ATTENTION_POOL_SIZE

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        distilled_width, attention_width = width // 2, width // 4
        self.distil = nn.ModuleList(
            apply_identity_init(build_conv(width, distilled_width, 1)) for _ in range(layer_count)
        )
        self.refine = nn.ModuleList(_build_separable_conv(width, width) for _ in range(layer_count))
        self.last = _build_separable_conv(width, distilled_width)
        self.fuse = apply_identity_init(build_conv((layer_count + 1) * distilled_width, width, 1), 0.5)
        self.reduce = apply_identity_init(build_conv(width, attention_width, 1))
        self.survey = apply_identity_init(build_conv(attention_width, attention_width, 3))
        self.attend = apply_identity_init(build_conv(attention_width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        distilled = []
        refined = x
        for distillation_conv, refinement_conv in zip(self.distil, self.refine, strict=True):
            distilled.append(distillation_conv(refined).relu_())
            refined = (refined + refinement_conv(refined)).relu_()
        distilled.append(self.last(refined).relu_())
        fused = self.fuse(torch.cat(distilled, 1))
        reduced = self.reduce(fused)
        context = reduced + _apply_pooled(self.survey, reduced, ATTENTION_POOL_SIZE, "bilinear")
        return x + fused * torch.sigmoid(self.attend(_ATTENTION_GAIN * context))


class _ModulationLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        level_width = width // len(MODULATION_POOL_SIZES)
        self.norm = nn.LayerNorm(width, eps=1e-3)
        self.levels = nn.ModuleList(
            apply_identity_init(build_conv(level_width, level_width, 3, level_width)) for _ in MODULATION_POOL_SIZES
        )
        self.gather = apply_identity_init(build_conv(width, width, 1), 0.5)
        self.widen = apply_identity_init(build_conv(width, 2 * width, 3))
        self.narrow = apply_identity_init(build_conv(2 * width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        chunks = normalized.chunk(len(self.levels), 1)
        level_outputs = [
            _apply_pooled(conv, chunk, pool_size, "nearest")
            for conv, chunk, pool_size in zip(self.levels, chunks, MODULATION_POOL_SIZES, strict=True)
        ]
        x = x + x * functional.gelu(self.gather(torch.cat(level_outputs, 1)))
        return _OUTPUT_DAMPING * (x + self.narrow(self.widen(x).relu_()))


class ModulationBlock(nn.Sequential):
    """Spatially adaptive feature modulation at four scales, then channel mixing, as in SAFMN (Sun et al., 2023)."""

    grid = max(MODULATION_POOL_SIZES)

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__(*(_ModulationLayer(width) for _ in range(layer_count)))


_MODULE_CLASSES = {"P": PlainBlock, "B": DistillationBlock, "M": ModulationBlock}


def build_modern_block(block_config: ModernKind, in_channels: int) -> nn.Module:
    """Build a P, B or M block that maps (N, in_channels, H, W) to (N, block_config.out, H, W)."""
    module_class, width = _MODULE_CLASSES[block_config.type], block_config.out
    return build_with_width_adapter(in_channels, width, lambda: module_class(width, block_config.layers))
