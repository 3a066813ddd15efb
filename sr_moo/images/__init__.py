"""Image codecs, MATLAB-compatible bicubic resampling, PSNR and SSIM."""

from sr_moo.images.bicubic import downscale, upscale_bicubic
from sr_moo.images.metrics import psnr, ssim
from sr_moo.images.reading import read_rgb

__all__ = ["downscale", "psnr", "read_rgb", "ssim", "upscale_bicubic"]
