"""The manual's figures of the pretrained models, and the rows of their table."""

import argparse

from matplotlib.figure import Figure
from skimage import data

import sr_moo
from benchmarks.common import IMAGE_DIRECTORY
from sr_moo.images import downscale, upscale_bicubic
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.reports import plot_published
from sr_moo.utils.units import format_count

CROP = slice(48, 176), slice(144, 304)


def plot_crops(top, bottom):
    lr = downscale(data.astronaut(), 4)
    outputs = {
        "bicubic, x4": upscale_bicubic(lr, 4),
        "micro, x4": TiledUpscaler(sr_moo.load_model("micro", scale=4))(lr),
    }
    for ax, (title, image) in zip((top, bottom), outputs.items(), strict=True):
        ax.imshow(image[CROP], interpolation="nearest")
        ax.set_title(title, fontsize=10)
        ax.axis("off")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    axes = figure.subplot_mosaic([["front", "before"], ["front", "after"]], width_ratios=[2.5, 1])
    plot_crops(axes["before"], axes["after"])
    plot_published(ax=axes["front"])
    figure.savefig(IMAGE_DIRECTORY / "models.png", dpi=110)
    sr_moo.filters("swift", data.astronaut(), IMAGE_DIRECTORY / "filters.png", overwrite=True)
    for row in sr_moo.models():
        sizes = (format_count(row[key]) for key in ("params", "trainable", "multi_adds"))
        scores = (f"{score['psnr']:.2f} / {score['ssim']:.4f}" for score in row["scores"].values())
        print("", f"`{row['name']}`", f"x{row['scale']}", *sizes, *scores, f"{sum(row['minutes']):.0f}", "", sep=" | ")


if __name__ == "__main__":
    main()
