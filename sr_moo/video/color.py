"""Conversion between a video's Y'CbCr frames and the RGB images that a network takes."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from av import VideoFrame
from av.video.reformatter import ChromaLocation, ColorRange, Colorspace, Interpolation, VideoReformatter

from sr_moo.images.decoded_image import DecodedImage

# Matrix coefficients of ITU-T H.273.
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6
MATRICES = {
    _BT709: Colorspace.ITU709,
    4: Colorspace.FCC,
    5: Colorspace.ITU601,
    _BT601: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
}
# Without these flags, libswscale repeats chroma samples and truncates, which darkens the image.
_INTERPOLATION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)


@dataclass(frozen=True)
class ColorFormat:
    """How a video's samples encode color. `subsampling` is "420", "422" or "444", and the codes are FFmpeg's."""

    bit_depth: int
    subsampling: str
    has_alpha: bool
    matrix: int
    range: int
    primaries: int
    transfer: int
    chroma_location: int


def detect_color_format(frame: VideoFrame) -> ColorFormat:
    """Return the color format for the output of `frame`, with the matrix and range that players assume if untagged.

    Players guess the matrix from the frame size, which upscaling changes, so the output is always tagged.
    """
    pixel_format = frame.format
    is_rgb = pixel_format.is_rgb or pixel_format.has_palette
    is_gray = len(pixel_format.components) <= 2 and not is_rgb
    matrix, color_range = frame.colorspace, frame.color_range
    if is_rgb or is_gray:
        matrix = _BT709
    elif matrix == _UNSPECIFIED:
        matrix = _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601
    if is_rgb:
        color_range = ColorRange.MPEG
    elif color_range == ColorRange.UNSPECIFIED:
        color_range = ColorRange.JPEG if is_gray or pixel_format.name.startswith("yuvj") else ColorRange.MPEG
    has_full_width, has_full_height = pixel_format.chroma_width(4) == 4, pixel_format.chroma_height(4) == 4
    subsampling = "444" if has_full_width else "422" if has_full_height else "420"
    has_alpha = any(component.is_alpha for component in pixel_format.components)
    return ColorFormat(
        bit_depth=max(8, *(component.bits for component in pixel_format.components)),
        subsampling="420" if is_gray else subsampling,
        has_alpha=has_alpha or (pixel_format.has_palette and bool(frame.to_ndarray(format="rgba")[..., 3].min() < 255)),
        matrix=matrix,
        range=color_range,
        primaries=frame.color_primaries,
        transfer=frame.color_trc,
        chroma_location=frame.chroma_location or ChromaLocation.LEFT,
    )


class ColorConverter:
    """A converter between frames of `color` and full-range RGB images, of 16 bits if the video has more than 8."""

    def __init__(self, color: ColorFormat) -> None:
        self._color = color
        if color.bit_depth > 8:
            self._rgb_format = "rgba64le" if color.has_alpha else "rgb48le"
        else:
            self._rgb_format = "rgba" if color.has_alpha else "rgb24"
        # Each caches the tables of one conversion, by its source and target pixel formats.
        self._reformatters = defaultdict[tuple[str, str], VideoReformatter](VideoReformatter)

    def convert_to_image(self, frame: VideoFrame) -> DecodedImage:
        color = self._color
        if not frame.format.is_rgb and not frame.format.has_palette:
            frame.colorspace, frame.color_range = color.matrix, color.range
            frame = self._convert_frame(frame, self._get_matrix_format(frame.format.name))
        pixels = self._convert_frame(frame, self._rgb_format, dst_color_range=ColorRange.JPEG).to_ndarray()
        return DecodedImage(pixels[..., :3], pixels[..., 3:] if color.has_alpha else None)

    def convert_to_frame(self, image: DecodedImage, pixel_format: str) -> VideoFrame:
        color = self._color
        pixels = image.color if image.alpha is None else np.dstack([image.color, image.alpha])
        frame = self._convert_frame(
            VideoFrame.from_ndarray(pixels, self._rgb_format),
            self._get_matrix_format(pixel_format),
            src_color_range=ColorRange.JPEG,
            dst_colorspace=MATRICES[color.matrix],
            dst_color_range=color.range,
        )
        return self._convert_frame(frame, pixel_format)

    def _get_matrix_format(self, pixel_format: str) -> str:
        """Return the format in which the matrix is applied to or from `pixel_format`: 4:4:4 above 8 bits."""
        return re.sub("4[0-4][0-4]p", "444p", pixel_format) if self._color.bit_depth > 8 else pixel_format

    def _convert_frame(self, frame: VideoFrame, pixel_format: str, **options: int) -> VideoFrame:
        # libswscale's default code has a gain error of 0.4% above 8 bits. Its new code is exact, but only for 4:4:4.
        interpolation = _INTERPOLATION | (Interpolation.UNSTABLE if self._color.bit_depth > 8 else 0)
        frame.chroma_location = self._color.chroma_location  # the converted frame inherits it
        reformatter = self._reformatters[frame.format.name, pixel_format]
        return reformatter.reformat(frame, format=pixel_format, interpolation=interpolation, **options)
