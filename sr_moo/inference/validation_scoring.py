"""Whole-image validation of a network on an `ImageSet` that is already in memory."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from sr_moo.data.image_set import ImageSet
from sr_moo.data.pairs import Example
from sr_moo.evaluation.objectives import SSIM, Objective
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.inference.whole_image_scorer import compute_mean_scores, upscale_example_bicubic
from sr_moo.networks import Network


def score_whole_images(network: Network | None, images: ImageSet, objective: Objective) -> dict[str, float]:
    """Return the mean "psnr" of `network` over the files of `images`, and its "ssim" if that is the `objective`.

    A `network` of None scores bicubic. A random degradation has a fixed seed, so every call scores the same inputs.
    """
    scale = images.task.scale
    upscaler = None if network is None else TiledUpscaler(network)

    def upscale_example(example: Example) -> np.ndarray:
        if upscaler is None:
            return upscale_example_bicubic(example, scale)
        return upscaler(example.lr, peak=example.peak)

    return compute_mean_scores(upscale_example, _iterate_files(images), scale, with_ssim=objective == SSIM)


def _iterate_files(images: ImageSet) -> Iterator[list[Example]]:
    """Yield the examples of each file in `images`, one for each plane."""
    pixels, task = images.pixels.map_array(), images.task
    rng = np.random.default_rng(0)
    for _, planes in groupby(images.images, lambda plane: plane.path):
        examples = []
        for plane in planes:
            hr = plane.hr.view(pixels)
            if plane.lr:
                lr = plane.lr.view(pixels)
            else:
                assert task.degrade is not None
                lr = task.degrade(hr, task.scale, task.get_peak(hr), rng)
            valid_mask = plane.valid_mask.view(pixels)[..., 0] > 0 if plane.valid_mask else None
            examples.append(Example.from_arrays(lr, hr, task.peak, valid_mask))
        yield examples
