"""Detection of the peak value of a dataset of 16-bit images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sr_moo.data.dataset_items import AnyPair, ImageFile
from sr_moo.data.image_planes import MAX_OVERSHOOT, ImagePlanes
from sr_moo.data.task import ImageTask
from sr_moo.images.peaks import round_up_to_peak, warn_of_clipping


class ValueRange(NamedTuple):
    """The range of 16-bit values in the pair whose HR file is `path`.

    `max_value` excludes outliers, and is None if both files have 8 bits. `hr_maximum` includes them, and is 0 if the
    HR file has 8 bits.
    """

    path: ImageFile
    max_value: int | None
    hr_maximum: int


def measure_range(pair: AnyPair, lr: ImagePlanes | None, hr: ImagePlanes, peak: int | None) -> ValueRange:
    """Measure the unclipped planes `lr` and `hr` of `pair`, and check a paired LR image against `peak`.

    The LR image counts only if it has a different range, since its ringing and noise may exceed the HR image's peak.
    """
    max_value = hr.find_max_value()
    hr_maximum = 0 if max_value is None else max(int(plane.max(initial=0)) for plane in hr.arrays)
    if pair.lr and lr and (lr_max_value := lr.find_max_value()) is not None:
        hr_peak = 0 if max_value is None else round_up_to_peak(max_value)
        # Downscaling spreads an outlier of the HR image over several LR pixels.
        is_spread_outlier = hr_maximum > hr_peak and not lr.exceeds_range(hr_peak)
        if max_value is None or (lr_max_value > MAX_OVERSHOOT * hr_peak and not is_spread_outlier):
            max_value = lr.clip_outliers(pair.lr, peak).find_max_value()
    return ValueRange(pair.hr, max_value, hr_maximum)


def resolve_peak(task: ImageTask, value_ranges: Sequence[ValueRange]) -> ImageTask:
    """Return `task` with its given peak or else that of `value_ranges`. The peak is None if no file has 16 bits."""
    max_values = [value_range.max_value for value_range in value_ranges if value_range.max_value is not None]
    if not max_values:
        return replace(task, peak=None)
    peak = task.peak or round_up_to_peak(max(max_values))
    warn_of_clipping([value_range.path for value_range in value_ranges if value_range.hr_maximum > peak], peak)
    return replace(task, peak=peak)
