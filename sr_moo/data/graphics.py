"""Synthetic graphics: saturated text, patterns and dither, which give far larger activations than photos do."""

import string
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_CHARACTERS = list(string.ascii_letters + string.digits + "      .,#|")
_FONT_SIZES = (7, 8, 9, 10, 11, 13, 16, 24)
_load_font = cache(ImageFont.load_default)


def render_graphics(seed: int, side: int) -> np.ndarray:
    """Return a (side, side, 3) uint8 image. Consecutive values of `seed` cycle through the types of graphics."""
    rng = np.random.default_rng(seed)
    coverage = _RENDERERS[seed % len(_RENDERERS)](rng, side).reshape(side, side, -1)
    if rng.random() < 0.25:  # a boundary between the graphic and a flat area
        coverage = coverage * (_sample_smooth_field(rng, side) > 0.4)[..., None]
    background = _sample_color(rng)
    foreground = 255 - background if rng.random() < 0.5 else _sample_color(rng)
    image = np.rint(background + coverage * (foreground - background)).astype(np.uint8)
    return np.ascontiguousarray(np.rot90(image, rng.integers(4)))


def _sample_color(rng: np.random.Generator) -> np.ndarray:
    is_saturated = rng.random() < 0.8
    return rng.choice([0.0, 0, 0, 128, 255, 255, 255], 3) if is_saturated else rng.uniform(0, 255, 3)


def _sample_smooth_field(rng: np.random.Generator, side: int) -> np.ndarray:
    cell_count = rng.integers(2, max(side // 4, 3))
    cells = Image.fromarray(rng.random((cell_count, cell_count), np.float32))
    return np.asarray(cells.resize((side, side), Image.Resampling.BICUBIC)).clip(0, 1)


# Each renderer returns the foreground's coverage, from 0 to 1, as (side, side) or (side, side, 3).


def _render_text(rng: np.random.Generator, side: int) -> np.ndarray:
    image, font_size = Image.new("L", (side, side)), int(rng.choice(_FONT_SIZES))
    draw = ImageDraw.Draw(image)
    draw.fontmode = "L" if rng.random() < 0.6 else "1"
    for top in range(-int(rng.integers(font_size)), side, font_size + int(rng.integers(3))):
        line = "".join(rng.choice(_CHARACTERS, 2 * side // font_size + 2))
        draw.text((-2, top), line, 255, _load_font(font_size))
    return np.asarray(image) / 255


def _render_checkerboard(rng: np.random.Generator, side: int) -> np.ndarray:
    """Render a checkerboard, stripes or a grid of dots, with cells of 1 to 4 pixels."""
    rows, columns = np.indices((side, side)) // rng.choice([1, 1, 1, 2, 3, 4])
    patterns = [rows + columns, rows + columns, rows, rows * columns]
    return patterns[rng.integers(len(patterns))] % 2


def _render_grating(rng: np.random.Generator, side: int) -> np.ndarray:
    """Render a sine or square wave of any frequency and direction."""
    phases = np.tensordot(rng.uniform(-np.pi, np.pi, 2), np.indices((side, side)), 1)
    wave = (1 + np.sin(phases)) / 2
    return wave > rng.uniform(0.2, 0.8) if rng.random() < 0.5 else wave


def _render_repeated_tile(rng: np.random.Generator, side: int) -> np.ndarray:
    """Render a repeated random binary tile, as in hatching and ordered dither."""
    period = int(rng.choice([2, 3, 4, 8]))
    tile = rng.random((period, period, rng.choice([1, 3]))) < 0.5
    return np.tile(tile, (side // period + 1, side // period + 1, 1))[:side, :side]


def _render_noise(rng: np.random.Generator, side: int) -> np.ndarray:
    """Render binary noise, in cells of 1 to 3 pixels as in pixel art and QR codes."""
    cell_size = rng.choice([1, 1, 2, 3])
    cells = rng.random((side, side, rng.choice([1, 3]))) < rng.uniform(0.05, 0.6)
    return cells.repeat(cell_size, 0).repeat(cell_size, 1)[:side, :side]


def _render_dither(rng: np.random.Generator, side: int) -> np.ndarray:
    fields = [_sample_smooth_field(rng, side) for _ in range(rng.choice([1, 3]))]
    return np.dstack([np.asarray(Image.fromarray(255 * field).convert("L").convert("1")) for field in fields])


def _render_lines(rng: np.random.Generator, side: int) -> np.ndarray:
    """Render crossing lines of several colors, as in a plot, with or without antialiasing."""
    supersampling = int(rng.choice([1, 2]))
    image = Image.new("RGB", (side * supersampling,) * 2)
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(2, side // 2 + 3)):
        color = tuple((255 * rng.integers(2, size=3)).tolist())
        draw.line(rng.integers(image.width, size=4).tolist(), color, int(rng.integers(1, 4)))
    return np.asarray(image.reduce(supersampling)) / 255


_RENDERERS = (
    _render_text,
    _render_checkerboard,
    _render_noise,
    _render_lines,
    _render_text,
    _render_grating,
    _render_repeated_tile,
    _render_dither,
)
