"""The torch modules of the residual dense blocks (RDB)."""

from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.dense.config import DenseKind, get_group_count
from sr_moo.layers.convolution import build_conv
from sr_moo.layers.equivariance import ChannelRepresentation, LayerRepresentations
from sr_moo.layers.feature_buffer import ConcatenatedFeatures


class DenseLayer(nn.Module):
    """A 3x3 convolution over `map_count` previous feature maps. Each of its `groups` reads a slice of every map."""

    def __init__(self, map_count: int, growth: int, groups: int) -> None:
        super().__init__()
        self.conv = build_conv(map_count * growth, growth, 3, groups)

    def forward(self, features: ConcatenatedFeatures) -> Tensor:
        return features.apply_conv(self.conv).relu_()


class ShrinkLayer(nn.Module):
    """A 1x1 bottleneck over `map_count` previous feature maps, then one 3x3 convolution applied `recursion` times."""

    def __init__(self, map_count: int, growth: int, recursion: int) -> None:
        super().__init__()
        self.squeeze = build_conv(map_count * growth, growth, 1) if map_count > 1 else None
        self.conv = build_conv(growth, growth, 3)
        self.recursion = recursion

    def forward(self, features: ConcatenatedFeatures) -> Tensor:
        x = features.concatenate_maps() if self.squeeze is None else features.apply_pointwise_conv(self.squeeze)
        for _ in range(self.recursion):
            x = self.conv(x).relu_()
        return x


def _build_layer(block_config: DenseKind, layer_number: int) -> nn.Module:
    if block_config.type in ("S", "C"):
        return ShrinkLayer(layer_number, block_config.growth, block_config.recursion)
    groups = get_group_count(layer_number) if block_config.type == "G" else 1
    return DenseLayer(layer_number, block_config.growth, groups)


class DenseBlock(nn.Module):
    """An R, S, G or C residual dense block, which maps (N, inputs, H, W) to (N, kind.out, H, W) for any H and W."""

    features_class = ConcatenatedFeatures
    grid = 2

    def __init__(self, kind: DenseKind, inputs: int) -> None:
        super().__init__()
        growth = kind.growth
        self.is_pooled = kind.type == "C"
        self.preserves_width = inputs == kind.out
        self.entry = build_conv(inputs, growth, 1) if inputs != growth else nn.Identity()
        self.layers = nn.ModuleList(_build_layer(kind, layer_number) for layer_number in range(1, kind.layers + 1))
        pooling_area = 4 if self.is_pooled else 1
        self.exit = build_conv((kind.layers + 1) * growth // pooling_area, kind.out, 1)
        self.projection = build_conv(inputs, kind.out, 1) if kind.out not in (inputs, growth) else None

    def get_channel_representations(self, order: int) -> LayerRepresentations:
        if not self.is_pooled:
            return {}
        return {self.exit: (ChannelRepresentation.build_reflection(self.exit.in_channels, order), None)}

    def forward(self, x: Tensor) -> Tensor:
        entry_output = self.entry(x)
        first_map = entry_output
        if self.is_pooled:
            first_map = functional.avg_pool2d(entry_output, 2, ceil_mode=True, count_include_pad=False)
        features = self.features_class(first_map, len(self.layers) + 1)
        for layer in self.layers:
            features.append(layer(features))
        if self.is_pooled:
            upsampled = functional.pixel_shuffle(features.concatenate_maps(), 2)
            residual = self.exit(upsampled[:, :, : x.shape[2], : x.shape[3]])
        else:
            residual = features.apply_pointwise_conv(self.exit)
        if self.projection is not None:
            return residual + self.projection(x)
        return residual + (x if self.preserves_width else entry_output)
