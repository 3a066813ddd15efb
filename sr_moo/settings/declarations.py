"""One declaration for each setting, which defines its Python keyword, its study file key and its CLI option."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sr_moo.settings.fields import (
    LOWERCASE,
    CommaSeparatedList,
    Count,
    Duration,
    ImageSources,
    Init,
    Integer,
    LowercaseString,
    ModelName,
    Number,
    Scale,
    Steps,
    String,
    StringList,
    StringOrCallable,
    build_string_validator,
)
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.utils.units import MAX_STEPS

MAX_POPULATION = 10_000
MAX_GENERATIONS = 100_000
MAX_THREADS = 1024


class ValueType(Enum):
    """The types of value that a study file's reader must treat specially."""

    DIRECTORY = auto()  # relative to the study file
    MODEL = auto()  # a file or a run directory is relative to the study file
    DURATION = auto()  # must have a unit
    ARCHITECTURES_OR_RUNS = auto()  # a run directory is relative to the study file


@dataclass(frozen=True)
class SettingSpec:
    """The properties of a setting beyond its type and default. `metavar` is only displayed, in `--help`.

    A setting that `is_fixed` is recorded in a run, and cannot change when that resumes. The others either do not
    affect scores, or are recorded indirectly: in the images' fingerprints, the recipe and the space.
    """

    metavar: str
    value_type: ValueType | None = None
    is_fixed: bool = False
    is_repeatable: bool = False


def _declare(
    default: Any,
    metavar: str,
    description: str,
    *,
    value_type: ValueType | None = None,
    is_fixed: bool = False,
    is_repeatable: bool = False,
    **constraints: Any,
) -> Any:
    """Return a pydantic field with `default`, the help text `description`, `constraints` and a `SettingSpec`."""
    field = Field(default, description=description, **constraints)
    field.metadata.append(SettingSpec(metavar, value_type, is_fixed, is_repeatable))
    return field


def _declare_directory(description: str) -> Any:
    return _declare(None, "DIR", f"{description} May be repeated.", value_type=ValueType.DIRECTORY, is_repeatable=True)


def _declare_duration(description: str, *, is_fixed: bool = False) -> Any:
    return _declare(None, "TIME", description, value_type=ValueType.DURATION, is_fixed=is_fixed)


def normalize_key(key: str) -> str:
    """Return `key` as a setting is declared: in lowercase, with underscores."""
    return key.lower().replace("-", "_")


def _normalize_algorithm_name(name: str) -> str:
    return re.sub("[ -]", "", name.lower()).replace("ii", "2")


class Settings(BaseModel):
    """An immutable, validated group of settings."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, in which None means not provided. Raise InputError for the first invalid one."""
        provided = {key: value for key, value in cls.normalize_keys(values).items() if value is not None}
        try:
            return cls.model_validate(provided)
        except ValidationError as error:
            first_error = error.errors()[0]
            name, value = first_error["loc"][0], first_error["input"]
            reason = first_error["msg"].removeprefix("Value error, ").replace("Input should", "It should").rstrip(".")
            raise InputError(f"{name} = {value!r:.200} cannot be used. {reason}.") from None

    @classmethod
    def normalize_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with each key as it is declared. Raise InputError for an unknown or duplicate key."""
        normalized: dict[str, Any] = {}
        for key, value in values.items():
            name = normalize_key(key)
            if name not in cls.model_fields:
                hint = cls.get_unknown_key_hint(name)
                raise InputError(hint or f"There is no setting '{key}'. {format_suggestion(name, cls.model_fields)}")
            if name in normalized:
                raise InputError(f"'{key}' is given twice. Keep one.")
            normalized[name] = value
        return normalized

    @classmethod
    def get_unknown_key_hint(cls, name: str) -> str | None:
        """Return the error message for an undeclared key `name` that is known not to be a misspelling."""
        return None

    @classmethod
    def get_spec(cls, name: str) -> SettingSpec:
        """Return the `SettingSpec` of the setting `name`."""
        return next(entry for entry in cls.model_fields[name].metadata if isinstance(entry, SettingSpec))

    def get_group_values(self, group: type[Settings], **overrides: Any) -> dict[str, Any]:
        """Return the values of the settings that `group` declares, updated with `overrides`."""
        return {name: getattr(self, name) for name in group.model_fields} | overrides

    def get_provided_values(self) -> dict[str, Any]:
        """Return the values that were set explicitly, and not by a field's default."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def get_fixed_values(self) -> dict[str, Any]:
        """Return the values that a run records, and that cannot change when it resumes."""
        return {name: value for name, value in self if self.get_spec(name).is_fixed}


class ImageSettings(Settings):
    """The keywords of `load_images`."""

    train: ImageSources = _declare_directory("HR training images. Default: the built-in photos.")
    val: ImageSources = _declare_directory("HR validation images. Default: a split of the training images.")
    train_lr: ImageSources = _declare_directory("Paired LR images for the training images.")
    val_lr: ImageSources = _declare_directory("Paired LR images for the validation images.")
    scale: Scale = _declare(2, "N", "1, 2 (default), 3 or 4. 1 restores at the same size.")
    channels: Integer = _declare(3, "1|3", "Input and output channels of a network. Default: 3.")
    degrade: StringOrCallable = _declare(
        None, "HOW", "The degradation of LR images: jpeg, noise, blur, photo, or ranges like 'noise=0..5 jpeg=40..95'."
    )
    peak: Integer | None = _declare(None, "N", "The peak value of 16-bit files, like 4095. Default: detected.")


class TrainingSettings(ImageSettings):
    """The settings of one training."""

    steps: Count = _declare(400, "N", "Training steps for a network, like 500 or 10K.", le=MAX_STEPS)
    recipe: Annotated[Any, LOWERCASE] = _declare("fast", "fast|paper", "The training recipe. Default: fast.")
    loss: Annotated[StringOrCallable, LOWERCASE] = _declare(
        None,
        "NAME",
        "A loss such as luma, local, fourier, l1 or ssim. Default: the recipe's, or ssim if that is the objective.",
    )
    learning_rate: Number | None = _declare(
        None, "RATE", "The peak learning rate of the kernels. Default: from the recipe and the steps.", gt=0, le=1
    )
    batch: Integer | None = _declare(None, "N", "The batch size, in patches.")
    patch: Integer | None = _declare(None, "N", "The side length of an LR patch.")
    val_crops: Integer = _declare(40, "N", "The number of validation crops.")
    seed: Integer = _declare(0, "N", "Default: 0.", ge=0, lt=2**63)
    threads: Integer | None = _declare(None, "N", "CPU threads for one training.", ge=1, le=MAX_THREADS)
    device: LowercaseString = _declare(
        "auto", "DEVICE", "auto (default), cpu, cuda, cuda:N, or for a search a list of those."
    )


class EvaluatorSettings(TrainingSettings):
    """The keywords of `TorchEvaluator`."""

    objective: Annotated[Literal["psnr", "ssim"], LOWERCASE] = _declare(
        "psnr", "psnr|ssim", "The score. Default: psnr."
    )
    steps: Steps = _declare(400, "N", "Training steps for a candidate. 0 scores its inherited weights.", le=MAX_STEPS)
    init: Init = _declare(
        "auto",
        "auto|none|MODEL",
        "Candidates inherit weights from the nearest pretrained model (default), from no model, or from MODEL.",
        value_type=ValueType.MODEL,
    )
    teacher: ModelName | None = _declare(
        None, "MODEL", "Train on this model's outputs, in place of the HR images.", value_type=ValueType.MODEL
    )
    value_range: String | None = _declare(None, "RANGE", "The pixel range of a teacher in another tool's ONNX file.")


class LimitSettings(Settings):
    """The constraints of a search, or of a selection from its results."""

    max_params: Count | None = _declare(None, "N", "Strict limit, like 325K or 1.2M.", is_fixed=True)
    max_multi_adds: Count | None = _declare(None, "N", "Strict limit at the output size, like 74G.", is_fixed=True)
    max_latency: Duration | None = _declare_duration("Strict limit at the output size, like 40ms.", is_fixed=True)
    limits: StringList | None = _declare(
        None,
        "LIMIT",
        "On any metric, in quotes: 'trainable<10K', 'ssim>0.9'. May be repeated.",
        is_fixed=True,
        is_repeatable=True,
    )


class LatencySettings(Settings):
    """The settings of the latency measurement."""

    latency: Any = _declare(None, "FUNCTION", "A function from an ONNX file's path to seconds, or a latency meter.")
    latency_command: str | list[str | Path] | None = _declare(
        None, "'CMD {model}'", "Measure on your own device: a command that prints the seconds of the ONNX file {model}."
    )
    latency_timeout: Duration | None = _declare_duration("For one run of --latency-command. Default: 5m.")
    latency_runtime: Annotated[Literal["torch", "onnx"], LOWERCASE] | None = _declare(
        None, "torch|onnx", "The runtime that latency is measured in. Default: torch."
    )
    latency_precision: Annotated[Literal["fp32", "fp16", "int8"], LOWERCASE] = _declare(
        "fp32", "fp32|fp16|int8", "The precision of the measured graph. Default: fp32. The others imply onnx."
    )
    latency_device: LowercaseString | None = _declare(None, "DEVICE", "Default: the first of --device.")
    latency_threads: Integer | None = _declare(
        None, "N", "CPU threads that latency is measured with. Default: all cores.", ge=1, le=MAX_THREADS
    )


class EvolutionSettings(Settings):
    """The settings that a search and a comparison share, apart from those of the evaluator and the limits."""

    preset: LowercaseString = _declare(
        "demo", "demo|laptop|gpu|paper", "Default: laptop, or demo with no images or a budget under 10m."
    )
    space: Any = _declare(
        None,
        "NAME",
        "gated, mixed, light, general, plain, tiny, small, full, modern or paper. Default: around the parents.",
    )
    objectives: CommaSeparatedList | None = _declare(
        None, "NAMES", "A score, then the other objectives. Default: psnr,params,multi_adds.", is_fixed=True
    )
    algorithm: Annotated[Literal["nsga2", "ga"], build_string_validator(_normalize_algorithm_name)] = _declare(
        "nsga2", "nsga2|ga", "A Pareto front, or the best score within limits.", is_fixed=True
    )
    population: Integer = _declare(8, "N", "Networks in a generation.", is_fixed=True, ge=2, le=MAX_POPULATION)
    generations: Integer = _declare(3, "N", "Raise it to extend a finished run.", ge=1, le=MAX_GENERATIONS)
    elites: Integer | None = _declare(None, "N", "For ga. Default: half the population.", is_fixed=True, ge=1)
    workers: Integer | None = _declare(None, "N", "Default: enough to use every core or GPU.")
    scheduler: str | None = _declare(None, "ADDRESS", "Train on this Dask cluster.")


class RunSettings(LatencySettings):
    """The settings that a search accepts, and a comparison does not."""

    output_size: Any = _declare(
        None, "WxH", "The output that Multi-Adds and latency are for. Default: 1280x720.", is_fixed=True
    )
    mutation: Annotated[Literal["guided", "paper", "random"], LOWERCASE] = _declare(
        "guided", "guided|paper|random", "Default: guided.", is_fixed=True
    )
    start_from: StringList = _declare(
        [],
        "ARCH|RUN",
        "Seed the initial population. May be repeated.",
        value_type=ValueType.ARCHITECTURES_OR_RUNS,
        is_repeatable=True,
    )
    final_steps: Integer | None = _declare(
        None,
        "N",
        "Further steps for the best finalists. Default: 10 x steps; from scratch, 4 x steps, or none in the demo.",
        ge=0,
        le=MAX_STEPS,
    )
    baselines: Integer = _declare(
        3,
        "N",
        "Networks to compare with. Default: the pretrained ones that fit, or 3 hand-designed.",
        ge=0,
        le=MAX_POPULATION,
    )
    budget: Duration | None = _declare_duration(
        "Search, and train the best network into best.safetensors, in this time, like 20m.", is_fixed=True
    )
    time_limit: Duration | None = _declare_duration("Stop cleanly after this long, like 2h.")


class SearchSettings(RunSettings, LimitSettings, EvolutionSettings, EvaluatorSettings):
    """Every setting of `search`. docs/reference/search.md describes them."""


SEARCH_ONLY_SETTINGS = (*RunSettings.model_fields, "max_latency")
