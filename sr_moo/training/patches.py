"""Batches of random training patches, gathered on the training device."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from sr_moo.data.image_set import ImageSet
from sr_moo.data.patch_sampler import PatchIndices, get_patch_sampler
from sr_moo.networks.devices import copy_to_device
from sr_moo.training.recipes import Recipe
from sr_moo.utils.shared_memory import SharedBytes

_device_copies: WeakKeyDictionary[SharedBytes, dict[torch.device, Tensor]] = WeakKeyDictionary()


def upload_pixels(images: ImageSet, device: torch.device) -> Tensor:
    """Return the bytes of `images`: on the GPU `device` if they fit into half its free memory, else on the host."""
    copies = _device_copies.setdefault(images.pixels, {})
    pixels = torch.from_numpy(images.pixels.map_array())
    if device in copies and len(copies[device]) != len(pixels):  # images were appended after the upload
        del copies[device]
    if device.type == "cuda" and device not in copies and pixels.numel() < torch.cuda.mem_get_info(device)[0] / 2:
        with suppress(torch.OutOfMemoryError):  # another worker allocated the memory first
            copies[device] = pixels.to(device)
    return copies.get(device, pixels)


def _gather_bytes(pixels: Tensor, indices: Tensor) -> Tensor:
    return pixels.index_select(0, indices.flatten()).view_as(indices)


class PatchLoader:
    """The training data loader. A batch depends only on `seed` and the step, so all candidates get the same ones."""

    def __init__(self, images: ImageSet, recipe: Recipe, seed: int, device: torch.device) -> None:
        self._pixels = upload_pixels(images, device)
        self._patch_size, self._task, self._device = recipe.patch, images.task, device
        self._sampler = get_patch_sampler(images, recipe.batch, recipe.patch, recipe.by_area, seed)
        self._positions = torch.arange(recipe.patch * images.scale, device=self._pixels.device)
        self._loaded_period = -1

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor]:
        """Return the (LR, HR) batch of `step`, as (N, channels, H, W) floats in [0, 1]."""
        period, step_in_period = divmod(step, self._sampler.steps)
        if period != self._loaded_period:
            self._loaded_period = period
            self._upload_indices(self._sampler.sample_indices(period, self._device.type != "cpu"))
        lr_layout, hr_layout = self._offsets_and_strides[:, :, step_in_period]
        lr = self._gather_patches(self._lr_pixels, lr_layout, self._patch_size)
        hr = self._gather_patches(self._pixels, hr_layout, self._patch_size * self._task.scale)
        return lr, hr

    def _upload_indices(self, indices: PatchIndices) -> None:
        def upload_array(array: np.ndarray) -> Tensor:
            return copy_to_device(torch.from_numpy(array), self._pixels.device)

        self._offsets_and_strides = upload_array(indices.offsets_and_strides)
        self._lr_pixels = self._pixels if indices.lr_pixels is None else upload_array(indices.lr_pixels)

    def _gather_patches(self, pixels: Tensor, offsets_and_strides: Tensor, size: int) -> Tensor:
        """Return (N, channels, size, size) patches from the bytes `pixels`. `offsets_and_strides` is (5, N)."""
        offset, row_stride, column_stride, channel_stride, is_16_bit = offsets_and_strides[:, :, None, None]
        positions, channels, peak = self._positions[:size, None], self._task.channels, self._task.peak
        offsets_in_row = (column_stride * positions + channel_stride * self._positions[:channels]).flatten(1)
        indices = (offset + row_stride * positions) + offsets_in_row[:, None]
        low_bytes = _gather_bytes(pixels, indices)
        if peak is None:
            patches = copy_to_device(low_bytes, self._device) / 255
        else:
            values = low_bytes + 256.0 * is_16_bit * _gather_bytes(pixels, indices + is_16_bit)
            normalized = values / (255 + (peak - 255) * is_16_bit)
            patches = copy_to_device(normalized.clamp_(max=1), self._device)  # bicubic may overshoot the peak
        return patches.view(-1, size, size, channels).permute(0, 3, 1, 2)
