"""The effective filter and bias of a network at an image: Theorem 1 and Algorithms 1 and 2 of the MuxOut paper."""

import os
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sr_moo.images import read_rgb
from sr_moo.inference.external_model import ExternalModel
from sr_moo.inference.loading import load_any_model
from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.onnx_model import OnnxModel
from sr_moo.inference.tiling import TiledUpscaler, check_output_range
from sr_moo.networks.devices import OutOfMemoryHandler
from sr_moo.space import Blocks
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike
from sr_moo.utils.units import check_seed
from sr_moo.utils.validation import validate_integer

MAX_RADIUS, MAX_LOCATIONS, MAX_WEIGHTS = 512, 10_000, 10**9
_UNTILED_RADIUS = 32
_DIFFERENCE_STEP, _REDUCED_PRECISION_STEP = 2**-13, 16 / 255
Locations = Iterable[tuple[int, int]]


class EffectiveFilters:
    """The linearization of `model` at `image`: output = W image + b, before any clamping.

    With each ReLU fixed in the state that `image` gives it, a network is exactly affine. For a network with other
    nonlinearities, W is the Jacobian at `image`, and b is the output minus W image.
    `image` is a file, or (H, W, 3) uint8 or floats in [0, 1]. Locations are (x, y). Each result is computed only
    from the input pixels within `radius` of its location, by default the network's measured receptive radius.
    It is exact where that covers the receptive field. Weights outside the image are zero.
    HRes's noise is fixed by `seed`, and counts as part of b. A single-channel network filters each channel separately.
    For an ONNX file, a spandrel checkpoint or a torch module, `columns` and `bias` are central finite differences.
    `scale` and `value_range` are as in `evaluate`.
    """

    def __init__(
        self,
        model: PathLike | nn.Module,
        image: PathLike | np.ndarray,
        radius: int | None = None,
        seed: int = 0,
        blocks: Blocks = (),
        *,
        scale: int | None = None,
        value_range: str | None = None,
    ) -> None:
        check_seed(seed)
        self.network = load_any_model(model, "cpu", blocks, scale, value_range)
        if isinstance(self.network, ExternalModel):
            self._dtype = torch.float32
        else:
            self._dtype = self.network.requires_grad_(False).first.weight.dtype
        self.scale, self.seed = self.network.scale, seed
        self.image = np.asarray(read_rgb(image) if isinstance(image, str | os.PathLike) else image)
        if self.image.shape[2:] != (3,) or not (self.image.dtype == np.uint8 or self.image.dtype.kind == "f"):
            raise InputError(f"image must be (H, W, 3) uint8 or floats, got {self.image.shape} {self.image.dtype}.")
        upscaler = TiledUpscaler(self.network)
        upscaler.check_size(*self.image.shape[:2])
        self._grid, self._fixed_size = upscaler.grid, upscaler.model.fixed_size
        if radius is None:
            radius = upscaler.overlap or _UNTILED_RADIUS
        self.radius = validate_integer("radius", radius, minimum=1, maximum=MAX_RADIUS, hint="in pixels")

    def columns(self, at: Locations) -> np.ndarray:
        """Return the columns of W, the interpolation filters, for the input pixels `at`.

        The axes are [location, input channel, output channel, output y, output x].
        The window covers the outputs of the input pixels within `radius`.
        """
        filters = []
        for x, y in self._validate_locations(at, 1):
            # The activations at the window's edge depend on pixels that are another `radius` away.
            crop, left, top = self._crop_image(x, y, 2 * self.radius)
            impulses = crop.new_zeros(3, *crop.shape[1:])
            impulses[:, :, y - top, x - left] = torch.eye(3)
            _, responses = self._compute_jvp(crop.repeat(3, 1, 1, 1), impulses, left, top)
            filters.append(self._extract_window(responses, x - left, y - top, self.scale))
        return np.array(filters)

    def rows(self, at: Locations) -> np.ndarray:
        """Return the rows of W, the gradients with respect to the input, for the output pixels `at`.

        The axes are [location, output channel, input channel, input y, input x].
        The window is centered on the input pixel that contains the location.
        """
        if isinstance(self.network, OnnxModel):
            raise InputError(f"rows needs gradients, which the ONNX file {self.network.name} lacks. Use columns.")
        filters = []
        for x, y in self._validate_locations(at, self.scale):
            input_x, input_y = x // self.scale, y // self.scale
            crop, left, top = self._crop_image(input_x, input_y, self.radius)
            crops = crop.repeat(3, 1, 1, 1).requires_grad_()
            with torch.enable_grad(), OutOfMemoryHandler("Use a smaller radius."):
                pixel = self._run_model(left, top, crops)[:, :, y - top * self.scale, x - left * self.scale]
                (gradients,) = torch.autograd.grad(pixel.trace(), crops)
            filters.append(self._extract_window(gradients, input_x - left, input_y - top, 1))
        return np.array(filters)

    def bias(self, at: Locations) -> np.ndarray:
        """Return the effective bias b for the output pixels `at`, with the axes [location, channel]."""
        biases = []
        for x, y in self._validate_locations(at, self.scale):
            crop, left, top = self._crop_image(x // self.scale, y // self.scale, self.radius)
            output, linear_term = self._compute_jvp(crop, crop.clone(), left, top)
            biases.append((output - linear_term)[0, :, y - top * self.scale, x - left * self.scale].numpy())
        return np.array(biases)

    def _validate_locations(self, at: Locations, scale: int) -> list[tuple[int, int]]:
        """Return `at` as integer pairs inside the image, whose size is multiplied by `scale`."""
        height, width = (side * scale for side in self.image.shape[:2])
        max_count = min(MAX_LOCATIONS, MAX_WEIGHTS // (3 * self.scale * (2 * self.radius + 1)) ** 2)
        at = list(at)
        if not 1 <= len(at) <= max_count:
            raise InputError(f"at must have 1 to {max_count:,} locations at radius {self.radius}, got {len(at):,}.")
        locations = []
        for location in at:
            if np.shape(location) != (2,):
                raise InputError(f"at must contain (x, y) pairs of integers, such as [(40, 25)], got {location!r}.")
            x, y = (validate_integer("Each coordinate in at", value, hint="such as [(40, 25)]") for value in location)
            if not (0 <= x < width and 0 <= y < height):
                raise InputError(f"Location {x},{y} is outside the image. Keep X under {width} and Y under {height}.")
            locations.append((x, y))
        return locations

    def _crop_image(self, x: int, y: int, radius: int) -> tuple[Tensor, int, int]:
        """Return the (1, 3, H, W) crop that covers `radius` around (`x`, `y`), and its left and top offsets."""
        fixed_height, fixed_width = self._fixed_size or (None, None)
        rows, columns = self._choose_span(y, radius, fixed_height), self._choose_span(x, radius, fixed_width)
        pixels = torch.from_numpy(self.image[rows, columns].copy())
        crop = pixels.to(self._dtype) / (255 if pixels.dtype == torch.uint8 else 1)
        return crop.permute(2, 0, 1)[None], columns.start, rows.start

    def _choose_span(self, center: int, radius: int, fixed_length: int | None) -> slice:
        """Cover `radius` pixels on both sides of `center`, or as many as a graph of `fixed_length` accepts."""
        # In a grid-aligned crop, blocks pool the same pixels as in the whole image. With no grid they need all of it.
        grid = self._grid or max(self.image.shape)
        if fixed_length is None:
            return slice(max(center - radius, 0) // grid * grid, center + radius + grid + 1)
        start = max(center - (fixed_length - grid) // 2, 0) // grid * grid if self._grid else 0
        if not start <= center < start + fixed_length:
            raise InputError(
                f"The graph's fixed side of {fixed_length} pixels cannot cover pixel {center}. Crop the image."
            )
        return slice(start, start + fixed_length)

    def _run_model(self, left: int, top: int, crops: Tensor) -> Tensor:
        """Run the model on `crops`, (N, 3, H, W), with the noise of their position (`left`, `top`)."""
        noise_inputs = sample_noise_inputs(self.network, self.seed, top, left, *crops.shape[2:])
        batch = crops.unflatten(1, (-1, self.network.channels)).flatten(0, 1)
        if isinstance(self.network, ExternalModel):
            noise_inputs = [noise.expand(len(batch), -1, -1, -1) for noise in noise_inputs]
            outputs = self.network.upscale_tile([batch, *noise_inputs])
        else:
            outputs = self.network(batch, *(noise.to(crops) for noise in noise_inputs))
        return outputs.unflatten(0, (len(crops), -1)).flatten(1, 2)

    def _compute_jvp(self, images: Tensor, tangents: Tensor, left: int, top: int) -> tuple[Tensor, Tensor]:
        """Return the outputs for `images`, and the Jacobian-vector product W `tangents`."""
        forward = partial(self._run_model, left, top)
        with OutOfMemoryHandler("Use a smaller radius."), warnings.catch_warnings():
            # torch warns about its internal use of TorchScript when it initializes forward-mode differentiation.
            warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)
            if isinstance(self.network, ExternalModel):
                outputs, derivatives = _estimate_jvp(forward, images, tangents, self._difference_step)
            else:
                outputs, derivatives, *_ = torch.func.jvp(forward, (images,), (tangents,))
        check_output_range(outputs)
        return outputs, derivatives

    @cached_property
    def _difference_step(self) -> float:
        """Choose the small step, unless halving it changes a derivative, as rounding to 8 or 16 bits does."""
        height, width = (min(side, 16) for side in self._fixed_size or (16, 16))
        image = 0.25 + torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0)) / 2
        forward = partial(self._run_model, 0, 0)
        _, derivative = _estimate_jvp(forward, image, image, _DIFFERENCE_STEP)
        _, half_step_derivative = _estimate_jvp(forward, image, image, _DIFFERENCE_STEP / 2)
        is_stable = derivative.dist(half_step_derivative) < 0.1 * derivative.norm()
        return _DIFFERENCE_STEP if is_stable else _REDUCED_PRECISION_STEP

    def _extract_window(self, maps: Tensor, x: int, y: int, scale: int) -> np.ndarray:
        """Extract the zero-padded window around the input pixel (`x`, `y`) from `maps`, which are at `scale`."""
        side = (2 * self.radius + 1) * scale
        padded = functional.pad(maps, [self.radius * scale] * 4)
        return padded[:, :, y * scale : y * scale + side, x * scale : x * scale + side].numpy().copy()


def _estimate_jvp(
    forward: Callable[[Tensor], Tensor], images: Tensor, tangents: Tensor, step: float
) -> tuple[Tensor, Tensor]:
    """Estimate the output of `forward` at `images`, and its derivative along `tangents`, by a central difference."""
    if step == _REDUCED_PRECISION_STEP:  # a quantized input saturates at black and white
        images = images.clamp(step * tangents, 1 - step * tangents)
    upper, lower = forward(images + step * tangents), forward(images - step * tangents)
    return (upper + lower) / 2, (upper - lower) / (2 * step)
