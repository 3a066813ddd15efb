"""Border widths of an (N, C, H, W) image, with replicate padding and cropping."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

Padding = Sequence[int]  # left, right, top, bottom, in pixels
NO_PADDING = (0, 0, 0, 0)


def sum_padding(inner: Padding, outer: Padding) -> Padding:
    """Add the widths of `inner` and `outer` on each side."""
    return [inner_width + outer_width for inner_width, outer_width in zip(inner, outer, strict=True)]


def pad_replicate(image: Tensor, padding: Padding) -> Tensor:
    """Pad `image` by `padding` with copies of its edge pixels. A negative width crops that side."""
    image = crop_border(image, [max(-width, 0) for width in padding])
    positive_padding = [max(width, 0) for width in padding]
    return functional.pad(image, positive_padding, "replicate") if any(positive_padding) else image


def crop_border(image: Tensor, border: Padding, scale: int = 1) -> Tensor:
    """Remove `scale` times the widths of `border` from the sides of `image`."""
    if not any(border):
        return image
    left, right, top, bottom = (scale * width for width in border)
    return image[:, :, top : -bottom or None, left : -right or None]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
