"""Export forms of the layers whose PyTorch forms reshape or gather by the input's size.

pnnx cannot convert such operators for ncnn. These forms compute the same values from the channel axis alone.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.blocks.dense.module import DenseBlock
from sr_moo.layers.convolution import build_conv
from sr_moo.layers.feature_buffer import ConcatenatedFeatures
from sr_moo.layers.muxout import MuxOut


class PortableMuxOut(nn.Module):
    """A square MuxOut of `channels` input channels, exported as a one-hot grouped convolution and a pixel shuffle."""

    def __init__(self, muxout: MuxOut, channels: int) -> None:
        super().__init__()
        self.muxout = muxout
        groups = channels // muxout.phase_count
        one_hot = functional.one_hot(muxout.table.flatten(), muxout.phase_count).repeat(groups, 1)
        self.selection = build_conv(channels, len(one_hot), 1, groups, bias=False)
        self.selection.weight = nn.Parameter(one_hot.float()[..., None, None], requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return functional.pixel_shuffle(self.selection(x), self.muxout.my)
        return self.muxout(x)


class PortableFeatures(ConcatenatedFeatures):
    """The input of a grouped convolution, exported as splits and one concatenation."""

    def concatenate_maps(self, groups: int = 1) -> Tensor:
        if groups == 1 or len(self.maps) == 1 or not torch.compiler.is_exporting():
            return super().concatenate_maps(groups)
        chunks_by_map = [feature_map.chunk(groups, 1) for feature_map in self.maps]
        return torch.cat([chunks[group] for group in range(groups) for chunks in chunks_by_map], 1)


def use_portable_layers(network: nn.Module) -> None:
    """Convert the dense blocks and the MuxOut stages of `network` to their portable forms, in place."""
    for module in list(network.modules()):
        if isinstance(module, DenseBlock):
            module.features_class = PortableFeatures
        elif isinstance(module, nn.Sequential):
            for index, (previous, layer) in enumerate(pairwise(list(module)), start=1):
                if isinstance(previous, nn.Conv2d) and isinstance(layer, MuxOut) and layer.my == layer.mx:
                    module[index] = PortableMuxOut(layer, previous.out_channels)
