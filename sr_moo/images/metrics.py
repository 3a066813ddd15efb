"""PSNR and SSIM as super-resolution papers report them: on luma (Y), without a border of `scale` pixels."""

import numpy as np

from sr_moo.images.peaks import detect_peak

SSIM_WINDOW = 11
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def _compute_luma(image: np.ndarray, border: int, peak: int) -> np.ndarray:
    """Return the unrounded BT.601 Y, from 16 to 235, of the (H, W, 1 or 3) integer `image` without its `border`."""
    weights = LUMA_WEIGHTS if image.shape[-1] == 3 else np.ones(1)
    return image[border:-border, border:-border] @ (weights * 219 / peak) + 16


def _compute_masked_mean(values: np.ndarray, valid_mask: np.ndarray | None, border: int) -> float:
    if valid_mask is not None:
        values = values[valid_mask[border:-border, border:-border]]
    return float(values.mean())


def compute_luma_mse(
    image: np.ndarray, ground_truth: np.ndarray, scale: int, peak: int = 255, valid_mask: np.ndarray | None = None
) -> float:
    """Return the luma mean squared error of two (H, W, 1 or 3) images, in 8-bit levels squared for any `peak`.

    It excludes a border of `scale` pixels, and the pixels outside the (H, W) `valid_mask`.
    """
    errors = _compute_luma(image, scale, peak) - _compute_luma(ground_truth, scale, peak)
    return _compute_masked_mean(np.square(errors), valid_mask, scale)


def convert_mse_to_psnr(mse: np.ndarray | float) -> np.ndarray:
    """Convert `mse`, in 8-bit levels squared, to PSNR. It is at most 100 dB, so that means and JSON stay finite."""
    return 10 * np.log10(255**2 / np.maximum(mse, 255**2 * 1e-10))


def _resolve_peak(image: np.ndarray, ground_truth: np.ndarray, peak: int | None) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the three arguments. If `peak` is None, detect it in `ground_truth` and clip the outliers above it."""
    if peak:
        return image, ground_truth, peak
    peak = detect_peak(ground_truth)
    if ground_truth.dtype == np.uint16 and ground_truth.max() > peak:
        return np.minimum(image, peak), np.minimum(ground_truth, peak), peak
    return image, ground_truth, peak


def psnr(
    image: np.ndarray, truth: np.ndarray, scale: int, peak: int | None = None, visible: np.ndarray | None = None
) -> float:
    """Return the peak signal-to-noise ratio in dB of `image` against `truth`, both (H, W, 1 or 3).

    It covers the (H, W) mask `visible`, without a border of `scale` pixels. `peak` is detected if it is None.
    """
    image, truth, peak = _resolve_peak(image, truth, peak)
    return float(convert_mse_to_psnr(compute_luma_mse(image, truth, scale, peak, visible)))


def ssim(
    image: np.ndarray, truth: np.ndarray, scale: int, peak: int | None = None, visible: np.ndarray | None = None
) -> float:
    """Return the structural similarity, with an 11x11 Gaussian window of sigma 1.5. The arguments are as for `psnr`."""
    from skimage.metrics import structural_similarity  # slow to import, and training does not need it

    image, truth, peak = _resolve_peak(image, truth, peak)
    _, ssim_map = structural_similarity(
        _compute_luma(image, scale, peak),
        _compute_luma(truth, scale, peak),
        data_range=255,
        gaussian_weights=True,
        sigma=1.5,
        use_sample_covariance=False,
        full=True,
    )
    radius = SSIM_WINDOW // 2
    return _compute_masked_mean(ssim_map[radius:-radius, radius:-radius], visible, scale + radius)
