"""Symmetric padding, the boundary condition that bicubic downscaling assumes. ONNX has no such padding mode.

With replicate padding instead, a trained network loses up to 1 dB near the border.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.inference.padding import Padding, pad_replicate
from sr_moo.layers.convolution import use_weight_seed


def pad_symmetric(image: Tensor, padding: Padding) -> Tensor:
    """Pad `image`, (N, C, H, W), by mirroring it about its edges. If it is too short, its far edge is replicated."""
    left, right, top, bottom = padding
    for axis, before, after, swapped_padding in (
        (3, left, right, (right, left, 0, 0)),
        (2, top, bottom, (0, 0, bottom, top)),
    ):
        if before or after:
            replicated = pad_replicate(image, swapped_padding)
            head = [replicated.narrow(axis, after, before).flip(axis)] if before else []
            # Indices from the end keep the image's size out of an exported graph: ncnn has no shape operators.
            trailing_pixels = torch.ops.aten.slice(replicated, axis, -before - after, -before or None)
            tail = [trailing_pixels.flip(axis)] if after else []
            image = torch.cat([*head, image, *tail], axis)
    return image


def pad_like_exported_graph(image: Tensor, padding: Padding, is_plain: bool) -> Tensor:
    """Pad `image` by `padding` as an exported graph pads its input. `is_plain` is that of its `InferenceModel`."""
    if not is_plain:
        return pad_symmetric(image, padding)
    inner_padding = [min(width, ShallowMirror.max_padding) for width in padding]
    outer_padding = [max(width - ShallowMirror.max_padding, 0) for width in padding]
    with use_weight_seed(0):
        mirror = ShallowMirror(image.shape[1])
        return pad_replicate(mirror(image, inner_padding), outer_padding)


class ShallowMirror(nn.Module):
    """Symmetric padding of up to two pixels, enough for a plain network, exported as only Pad, Add and Conv.

    The corners are approximate, and the exported graph needs an input of at least 2x2 pixels.
    """

    max_padding = 2

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.negation = nn.Conv2d(channels, channels, 1, bias=False)
        self.negation.weight = nn.Parameter(-torch.eye(channels)[..., None, None], requires_grad=False)

    def forward(self, image: Tensor, padding: Padding) -> Tensor:
        is_exporting = torch.compiler.is_exporting()
        if max(padding) < self.max_padding or (not is_exporting and min(image.shape[2:]) == 1):
            return pad_symmetric(image, padding)
        first_ring = [min(width, 1) for width in padding]
        second_ring = [max(width - 1, 0) for width in padding]
        # Reflect padding skips the edge pixel, so it puts the values of the second ring into the first.
        reflected = functional.pad(image, first_ring, "reflect")
        correction = pad_replicate(image, first_ring) + (self.negation(reflected) if is_exporting else -reflected)
        return pad_replicate(reflected, second_ring) + functional.pad(correction, second_ring)
