"""Training hyperparameters other than the number of steps, and their named presets."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from sr_moo.space import Model, Upscaler
from sr_moo.training.losses.base import Loss
from sr_moo.training.losses.custom import CustomLoss, LossFunction
from sr_moo.training.losses.registry import get_loss_class, list_loss_names
from sr_moo.utils.errors import InputError, format_suggestion

MAX_BATCH_SIZE = 4096
MIN_PATCH_SIZE, MAX_PATCH_SIZE = 4, 1024
OUT_OF_MEMORY_HINT = "Use a smaller batch or patch."
_REFERENCE_STEP_COUNT = 3000  # the longest training that uses the full `shampoo_rate`
_MIN_ADAPTATION_STEPS = 50  # a shorter fine-tuning needs a lower learning rate and a longer warm-up
_WARMUP_FRACTION, _DECAY_FRACTION = 0.05, 0.6


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of a training. Runs, model files and cache keys store the fields by name.

    - `batch` is the batch size, `patch` the side of an LR patch, and `loss` a registered name or a `CustomLoss`.
    - `rate` and `beta2` are Adam's learning rate and second-moment decay. `schedule` is the learning rate schedule.
    - `muon_rate`, if set, is the learning rate of Muon, which trains all kernels but the input and output ones.
    - `shampoo_rate`, if set, makes Shampoo train every kernel, with a learning rate of `shampoo_rate / sqrt(fan_in)`.
    - `muon_decay` is the decoupled weight decay of both.
    - `quick_start` replaces torch's default initialization by identity initialization.
    - `by_area` samples images in proportion to their area, and not uniformly.
    - `rescales` are the factors of the scale augmentation of a small training set.
    - `bfloat16` enables mixed-precision training on devices with a native 16-bit format.
    """

    batch: int
    patch: int
    rate: float
    schedule: Literal["constant", "trapezoid", "triangle", "halving"]
    muon_rate: float | None = None
    beta2: float = 0.999
    quick_start: bool = False
    muon_decay: float = 0.0
    loss: str | CustomLoss = "l1"
    by_area: bool = False
    rescales: tuple[float, ...] = ()
    bfloat16: bool = False
    shampoo_rate: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.batch <= MAX_BATCH_SIZE:
            raise InputError(f"batch must be from 1 to {MAX_BATCH_SIZE}, got {self.batch}.")
        if not MIN_PATCH_SIZE <= self.patch <= MAX_PATCH_SIZE:
            raise InputError(f"patch must be from {MIN_PATCH_SIZE} to {MAX_PATCH_SIZE} pixels, got {self.patch}.")
        get_loss_class(self.loss)

    @property
    def loss_class(self) -> type[Loss]:
        return get_loss_class(self.loss)

    def validate_loss(self, scale: int, is_generative: bool = False) -> None:
        """Raise `InputError` unless the loss suits a network of `scale`, which has noise inputs if `is_generative`."""
        if self.loss_class.is_generative != is_generative:
            network_description = "a network with noise inputs" if is_generative else "a network without noise inputs"
            expected = " or ".join(map(repr, list_loss_names(is_generative)))
            raise InputError(f"loss must be {expected} for {network_description} (HRes has them), got {self.loss!r}.")
        min_patch = math.ceil(self.loss_class.min_target_size / scale)
        if self.patch < min_patch:
            raise InputError(
                f"patch must be at least {min_patch} pixels for loss={self.loss!r} at x{scale}, got {self.patch}."
            )

    def adapt_to_steps(self, steps: int, previous_steps: int = 0) -> Recipe:
        """Return the recipe with `shampoo_rate` scaled for `steps` steps that follow `previous_steps` steps.

        Shampoo's updates have a fixed norm, so a long training needs a lower learning rate to converge. A short
        fine-tuning needs a still lower one, or it cannot recover from its own first updates.
        """
        if self.shampoo_rate is None:
            return self
        total_steps = previous_steps + steps
        multiplier = min(_REFERENCE_STEP_COUNT / total_steps, 1) ** (1 / 3) * (steps / total_steps) ** 0.5
        return replace(self, shampoo_rate=float(f"{self.shampoo_rate * multiplier:.3g}"))  # rounded, as it is stored

    def adapt_to_fine_tuning(self, steps: int, previous_steps: int, adaptation: tuple[float, int] | None) -> Recipe:
        """Return `adapt_to_steps(steps, previous_steps)`, with a higher learning rate if `adaptation` calls for one.

        `adaptation` is a factor of the learning rate from scratch, and the steps that were taken with it so far.
        """
        recipe = self.adapt_to_steps(steps, previous_steps)
        if adaptation is None or recipe.shampoo_rate is None:
            return recipe
        rate_factor, adaptation_steps = adaptation
        rate_factor *= min(steps / _MIN_ADAPTATION_STEPS, 1) ** 0.5
        adaptation_rate = rate_factor * (self.adapt_to_steps(steps, adaptation_steps).shampoo_rate or 0)
        schedule = "triangle" if steps < _MIN_ADAPTATION_STEPS and self.schedule == "trapezoid" else self.schedule
        return replace(self, schedule=schedule).with_learning_rate(max(recipe.shampoo_rate, adaptation_rate))

    def with_learning_rate(self, learning_rate: float) -> Recipe:
        """Return the recipe with `learning_rate` for the optimizer of the kernels, and Adam's scaled in proportion."""
        if self.shampoo_rate:
            return replace(self, rate=self.rate * learning_rate / self.shampoo_rate, shampoo_rate=learning_rate)
        if self.muon_rate:
            return replace(self, rate=self.rate * learning_rate / self.muon_rate, muon_rate=learning_rate)
        return replace(self, rate=learning_rate)

    def with_loss(self, loss: str | LossFunction | CustomLoss | None, channels: int, scale: int) -> Recipe:
        """Return the recipe with `loss`, if it is set. A user's loss is validated for `channels` and `scale`."""
        if loss is None or isinstance(loss, str):
            return replace(self, loss=loss or self.loss)
        return replace(self, loss=CustomLoss(loss, channels, self.patch * scale))

    def replace_muon_with_shampoo(self) -> Recipe:
        """Return the recipe with Shampoo's default settings in place of Muon, if it uses Muon."""
        if not self.muon_rate:
            return self
        return replace(self, rate=1e-3, muon_rate=None, muon_decay=0.0, shampoo_rate=0.024)

    def to_settings(self) -> dict[str, Any]:
        """Return the fields as they are stored. `shampoo_rate` is omitted unless it is set."""
        values = vars(self) | {"loss": str(self.loss)}
        return {name: value for name, value in values.items() if name != "shampoo_rate" or value}

    def compute_learning_rate_multiplier(self, step: int, steps: int) -> float:
        """Return the learning rate schedule's factor at the zero-based `step` of `steps`.

        "trapezoid" is a warmup-stable-decay (WSD) schedule with linear ramps, and "triangle" warms up until that
        decay begins. "halving" is a step decay.
        """
        if self.schedule in ("trapezoid", "triangle"):
            warmup_fraction = _WARMUP_FRACTION if self.schedule == "trapezoid" else 1 - _DECAY_FRACTION
            warmup = (step + 1) / (warmup_fraction * steps)
            decay = (steps - step) / (_DECAY_FRACTION * steps)
            return min(warmup, 1, decay)
        if self.schedule == "halving":
            return 0.5 ** (10 * step // (3 * steps))
        return 1.0


# Adam's learning rate is well below Muon's: at Muon's, the output layer makes larger networks unstable.
_FAST = Recipe(
    batch=4,
    patch=32,
    rate=3e-4,
    muon_rate=2e-3,
    schedule="trapezoid",
    beta2=0.99,
    quick_start=True,
    loss="luma",
    bfloat16=True,
)
SEARCH_RECIPES = {"fast": _FAST, "paper": Recipe(batch=16, patch=32, rate=1e-4, schedule="constant")}
RETRAINING_RECIPES = {
    # A long training overfits a small data set, so it uses weight decay and scale augmentation.
    "fast": replace(_FAST, batch=8, rate=1e-3, muon_decay=0.05, by_area=True, rescales=(0.8, 0.6)),
    "paper": Recipe(batch=16, patch=64, rate=1e-4, schedule="halving"),
}
_MINIMAL_FRAME_RECIPES = RETRAINING_RECIPES | {
    "fast": replace(RETRAINING_RECIPES["fast"].replace_muon_with_shampoo(), patch=24, loss="local")
}
_UPSCALER_RECIPES = {
    "SRes": {
        "fast": replace(RETRAINING_RECIPES["fast"], loss="ssim"),
        "paper": Recipe(batch=20, patch=32, rate=1e-3, schedule="constant", loss="ssim"),
    },
    "HRes": {
        "fast": replace(RETRAINING_RECIPES["fast"], loss="adversarial", batch=4, patch=24, rate=3e-4, muon_rate=6e-4),
        "paper": Recipe(batch=20, patch=32, rate=1e-4, schedule="constant", loss="adversarial"),
    },
}
# The ESRN paper's 1,000 epochs, of 300 steps as in its search preset.
RETRAINING_STEPS = {"fast": 10_000, "paper": 300_000}


def get_retraining_recipes(architecture: Model) -> dict[str, Recipe]:
    """Return the recipes for a full training of `architecture`, by name."""
    if isinstance(architecture, Upscaler):
        return _UPSCALER_RECIPES[architecture.name]
    return _MINIMAL_FRAME_RECIPES if architecture.frame == "minimal" else RETRAINING_RECIPES


def resolve_recipe(
    recipe: str | Recipe,
    presets: dict[str, Recipe],
    batch: int | None,
    patch: int | None,
    loss: str | CustomLoss | None = None,
) -> Recipe:
    """Return `recipe`, or the one of that name in `presets`, with `batch`, `patch` and `loss` where they are set."""
    if isinstance(recipe, str):
        if recipe not in presets:
            raise InputError(f"Unknown recipe {recipe!r}. {format_suggestion(recipe, presets)}")
        recipe = presets[recipe]
    return replace(
        recipe,
        loss=recipe.loss if loss is None else loss,
        batch=recipe.batch if batch is None else int(batch),
        patch=recipe.patch if patch is None else int(patch),
    )
