"""The MuxOut paper's experiments at x4: SRes against bicubic, samples of HRes, and the effective filters of both.

Each item trains the models that it needs, or reuses them.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data

import sr_moo
from benchmarks import common
from sr_moo.images import downscale, psnr, upscale_bicubic
from sr_moo.images.metrics import LUMA_WEIGHTS
from sr_moo.inference.filters import EffectiveFilters
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.reports.filter_view import compute_filter_figure_size, find_flat_and_edge_pixels, plot_filters

SCALE = 4
STEPS = {"SRes": 1500, "HRes": 500}
SAMPLE_SEEDS = (0, 1)
CROPS = [(data.chelsea, np.s_[60:220, 120:280]), (data.coffee, np.s_[200:360, 300:460])]
FILTER_RADIUS, LOCATION_COUNT, BORDER_WIDTH = 4, 16, 8
GRADIENT_QUANTILES = {"flat": (0, 0.1), "edge": (0.95, 1)}


def train_model(name, arguments):
    """Return the path of the trained upscaler `name`. HRes starts from the weights of SRes."""
    settings = {"init": train_model("SRes", arguments)} if name == "HRes" else {"scale": SCALE}
    path = arguments.out / f"{name.lower()}.safetensors"
    return sr_moo.train(name, train=arguments.train, val=arguments.val, steps=STEPS[name], out=path, **settings).path


def load_photo(read_photo):
    photo = read_photo()
    return photo[: len(photo) // SCALE * SCALE, : photo.shape[1] // SCALE * SCALE]


def score_models(arguments):
    models = {"Bicubic": "bicubic", **{name: train_model(name, arguments) for name in STEPS}}
    scores = {name: sr_moo.evaluate(model, arguments.test, scale=SCALE) for name, model in models.items()}
    return {
        name: {dataset.name: [round(dataset.psnr, 3), round(dataset.ssim, 4)] for dataset in model_scores.datasets}
        for name, model_scores in scores.items()
    }


def plot_samples(arguments):
    sres, hres = (sr_moo.load_model(train_model(name, arguments)) for name in STEPS)
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    scores = {}
    for axes, (read_photo, crop) in zip(figure.subplots(len(CROPS), 3 + len(SAMPLE_SEEDS)), CROPS, strict=True):
        original = load_photo(read_photo)
        lr = downscale(original, SCALE)
        outputs = {"Bicubic": upscale_bicubic(lr, SCALE), "SRes": TiledUpscaler(sres)(lr)}
        outputs |= {f"HRes, seed {seed}": TiledUpscaler(hres)(lr, seed=seed) for seed in SAMPLE_SEEDS}
        photo_scores = {name: round(psnr(output, original, SCALE), 2) for name, output in outputs.items()}
        for ax, (name, image) in zip(axes, (outputs | {"Original": original}).items(), strict=True):
            ax.imshow(image[crop], interpolation="nearest")
            ax.set_title(f"{name}: {photo_scores[name]:.2f} dB" if name in outputs else name, fontsize=9)
            ax.set_axis_off()
        scores[read_photo.__name__] = photo_scores
    figure.savefig(common.IMAGE_DIRECTORY / "hres-samples.png", dpi=100)
    return scores


def sample_locations(image, quantiles):
    """Sample (x, y) of pixels in `image` whose luma gradient lies between the two `quantiles`."""
    gradient = ndimage.gaussian_gradient_magnitude(image @ LUMA_WEIGHTS, 1.5)
    interior = gradient[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH]
    lower_bound, upper_bound = np.quantile(interior, quantiles)
    pixels = np.argwhere((interior >= lower_bound) & (interior <= upper_bound)) + BORDER_WIDTH
    return [(x, y) for y, x in np.random.default_rng(0).choice(pixels, LOCATION_COUNT, replace=False).tolist()]


def measure_anisotropy(filters, locations):
    """Return the fraction of each luma filter's energy that averaging over its four rotations removes."""
    window = slice((filters.radius - FILTER_RADIUS) * SCALE, (filters.radius + FILTER_RADIUS + 1) * SCALE)
    responses = np.einsum("lioyx,o->lyx", filters.columns(locations)[..., window, window], LUMA_WEIGHTS)
    symmetric = np.mean([np.rot90(responses, turns, axes=(1, 2)) for turns in range(4)], axis=0)
    return ((responses - symmetric) ** 2).sum((1, 2)) / (responses**2).sum((1, 2))


def plot_effective_filters(arguments):
    lr = downscale(load_photo(data.coffee), SCALE)
    pixels, (width, height) = find_flat_and_edge_pixels(lr), compute_filter_figure_size(2)
    figure = Figure(figsize=(width, 2 * height), layout="constrained")
    anisotropy = {}
    for ax, name in zip(figure.subplots(len(STEPS)), STEPS, strict=True):
        filters = EffectiveFilters(train_model(name, arguments), lr)
        plot_filters(filters, pixels, ax).set_title(name, loc="left")
        anisotropy[name] = {
            region: common.format_median_and_range(measure_anisotropy(filters, sample_locations(lr, quantiles)), 3)
            for region, quantiles in GRADIENT_QUANTILES.items()
        }
    figure.savefig(common.IMAGE_DIRECTORY / "muxout-filters.png", dpi=90)
    return anisotropy


ITEMS = {"scores": score_models, "samples": plot_samples, "filters": plot_effective_filters}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=ITEMS)
    common.add_image_arguments(parser)
    parser.add_argument("--test", nargs="+", help="directories of HR test images, for the item scores")
    parser.add_argument("--out", type=Path, default="runs/muxout", help="directory of the trained models")
    arguments = parser.parse_args()
    if arguments.item == "scores" and not arguments.test:
        parser.error("the item scores requires --test DIRECTORY...")
    results = ITEMS[arguments.item](arguments)
    print(results)
    common.save_results("muxout", common.load_results("muxout") | {arguments.item: results})


if __name__ == "__main__":
    main()
