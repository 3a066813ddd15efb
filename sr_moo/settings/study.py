"""The settings of a search: a preset, overridden by a study file, overridden by options."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sr_moo.blocks.cost import count_input_pixels
from sr_moo.blocks.rules import get_type_name
from sr_moo.evaluation.objective_spec import ObjectiveSpec, parse_limits
from sr_moo.evaluation.objectives import LATENCY, MULTI_ADDS, SSIM
from sr_moo.settings.declarations import LatencySettings, SearchSettings, SettingSpec, ValueType
from sr_moo.settings.fields import INIT_KEYWORDS, to_string_list
from sr_moo.settings.presets import INHERITANCE_PRESETS, PRESETS
from sr_moo.settings.space_table import SpaceTable
from sr_moo.space import Architecture, BlockKind, SearchSpace
from sr_moo.space.cost_constraints import SIZE_METRICS
from sr_moo.space.default_space import select_default_space
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.utils.file_io import PathLike
from sr_moo.utils.units import parse_duration, reject_thousands_dot

type StudyMigration = Callable[[dict[str, Any]], dict[str, Any]]

_MIN_LAPTOP_BUDGET = 600  # seconds; with less, the default preset is "demo" even for the user's images
_GIGA = 10**9
_UNKNOWN_KEY_HINTS = {
    "blocks": "A study file never runs code. Pass custom blocks as --blocks FILE.py, or blocks=[...].",
    "latency_objective": "There is no setting 'latency_objective'. Use objectives = 'psnr,params,multi_adds,latency'.",
    "max_flops": "There is no setting 'max_flops'. Use 'max_multi_adds', which are half the FLOPs.",
    "out": "'out' is not a setting. Pass the run directory as --out, and put blocks' channels under [space].",
}


class Study(SearchSettings):
    """The settings of a search, with its `space` built."""

    space: SearchSpace
    _provided_names: frozenset[str] = frozenset()

    def is_provided(self, name: str) -> bool:
        """Return whether the setting `name` comes from the user, and not from a preset or a default."""
        return name in self._provided_names

    @classmethod
    def get_spec(cls, name: str) -> SettingSpec:
        return SearchSettings.get_spec(name)  # `space` is redeclared here only to narrow its type

    @classmethod
    def get_unknown_key_hint(cls, name: str) -> str | None:
        if name in _UNKNOWN_KEY_HINTS:
            return _UNKNOWN_KEY_HINTS[name]
        if name in SpaceTable.model_fields:
            return f"'{name}' is a setting of the space. Put it under [space]."
        return None

    @property
    def inherits(self) -> bool:
        """Whether candidates inherit weights."""
        return self.init != "none"

    @property
    def is_near_parents(self) -> bool:
        """Whether the space surrounds the models that candidates inherit from, so that a few steps rank them."""
        return self.inherits and bool(self.space.subspaces)

    @property
    def goals(self) -> ObjectiveSpec:
        return ObjectiveSpec.from_settings(dict(self))


def load_settings(
    path: PathLike | None, overrides: Mapping[str, Any], migrate: StudyMigration | None = None
) -> dict[str, Any]:
    """Return the settings in the study file `path`, if any, updated with the `overrides` that are not None.

    `migrate` converts the file's values before they are validated.
    """
    file_settings = {} if path is None else _read_study_file(Path(path).expanduser(), migrate)
    return file_settings | {key: value for key, value in Study.normalize_keys(overrides).items() if value is not None}


def build_study(
    path: PathLike | None,
    overrides: Mapping[str, Any],
    custom_blocks: Sequence[BlockKind] = (),
    default_space: SearchSpace | None = None,
    default_init: str = "none",
    parent: Architecture | None = None,
) -> Study:
    """Return the validated settings from the preset, the study file `path` and `overrides`.

    Each type in `custom_blocks` is added to the space, unless that already has a block of the type.
    `default_space` replaces the preset's space. `default_init` applies unless `init` is provided, and `parent` is the
    architecture of a model that it names.
    """
    provided = load_settings(path, overrides)
    preset = _select_preset(provided)
    space = _build_space(provided.get("space"), default_space or PRESETS[preset]["space"], custom_blocks)
    values = {"init": default_init} | provided | {"preset": preset, "space": space}
    study = Study.from_values(PRESETS[preset] | values)
    count_input_pixels(study.scale)  # rejects an unsupported scale
    if study.init == "auto" and (study.recipe == "paper" or "minimal" not in space.options["frame"]):
        study = study.model_copy(update={"init": "none"})
    if study.inherits and preset in INHERITANCE_PRESETS:
        if "space" not in provided and default_space is None and not custom_blocks:
            space = _select_space_around_parents(study, parent) or space
        if space.subspaces:
            study = Study.from_values(PRESETS[preset] | INHERITANCE_PRESETS[preset] | values | {"space": space})
    study._provided_names = frozenset(provided)
    _validate_study(study)
    return _canonicalize_objectives(study)


def _select_space_around_parents(study: Study, parent: Architecture | None) -> SearchSpace | None:
    """Return a space around `parent`, or around the pretrained models, unless the limits of `study` are far below."""
    objective_spec = study.goals
    limits = {column: objective_spec.get_upper_bound(column) for column in SIZE_METRICS}
    if limits[MULTI_ADDS.column] is not None:
        limits[MULTI_ADDS.column] *= _GIGA / objective_spec.output_size.convert_multi_adds(_GIGA)
    uses_latency = LATENCY.column in objective_spec.metrics
    space = select_default_space(study.scale, limits, uses_latency=uses_latency, parent=parent)
    return None if space is None else SearchSpace.from_name(space)


def _select_preset(provided: Mapping[str, Any]) -> str:
    default_preset = "demo"
    if "train" in provided and parse_duration(provided.get("budget", _MIN_LAPTOP_BUDGET)) >= _MIN_LAPTOP_BUDGET:
        default_preset = "laptop"
    preset = str(provided.get("preset", default_preset)).strip().lower()
    if preset not in PRESETS:
        raise InputError(f"There is no preset '{preset}'. {format_suggestion(preset, PRESETS)}")
    return preset


def _build_space(value: Any, default_space: str | SearchSpace, custom_blocks: Sequence[BlockKind]) -> SearchSpace:
    """Return the space for the setting's `value`: None, a name, a SearchSpace or a `[space]` table."""
    if value is None:
        space = SearchSpace.from_name(default_space)
    elif isinstance(value, Mapping):
        space = SpaceTable.from_values(value).build(default_space, custom_blocks)
    elif isinstance(value, SearchSpace):
        space = value
    else:
        space = SearchSpace.from_name(str(value).strip().lower())
    included_types = set(map(get_type_name, space.kinds))
    missing_blocks = [config for config in custom_blocks if get_type_name(config) not in included_types]
    if not missing_blocks:
        return space
    try:
        return space.replace(kinds=[*space.kinds, *missing_blocks])
    except InputError as error:
        if space.options["symmetry"] == (1,):
            raise
        raise InputError(f"{error} For a space without weight tying, pass --space tiny, small or full.") from error


def _validate_study(study: Study) -> None:
    """Raise InputError if the settings of `study` conflict."""
    objective_spec = study.goals
    if study.budget and study.time_limit:
        raise InputError("'budget' already limits the duration of the search. Omit 'time_limit'.")
    if study.steps == 0 and not study.inherits:
        raise InputError(
            "steps=0 scores inherited weights, but these candidates start from scratch. "
            "Pass steps >= 1, or a space with pretrained models, or --init MODEL."
        )
    if study.elites is not None and study.algorithm != "ga":
        raise InputError(
            f"elites={study.elites} requires the algorithm 'ga', got '{study.algorithm}'. Select it, or omit 'elites'."
        )
    latency_keys = sorted(filter(study.is_provided, LatencySettings.model_fields))
    if latency_keys and LATENCY.column not in objective_spec.metrics:
        raise InputError(
            f"'{latency_keys[0]}' has no effect without latency as a limit or an objective. Add 'max_latency'."
        )
    if study.is_provided("objective") and study.objective != objective_spec.score.column:
        raise InputError(
            f"'objective' is {study.objective}, but 'objectives' begins with {objective_spec.score}. Keep one."
        )


def _canonicalize_objectives(study: Study) -> Study:
    """Return `study` with objectives and limits in canonical form, so that any spelling resumes the same run."""
    canonical: dict[str, Any] = {}
    if study.objectives:
        canonical["objectives"] = list(map(str, study.goals.objectives))
    if study.limits:
        canonical["limits"] = sorted({limit.text for limit in parse_limits(study.limits)})
    if study.goals.score == SSIM:
        canonical["objective"] = SSIM.column
    output_size = study.goals.output_size
    canonical["output_size"] = None if output_size.is_default else str(output_size)
    return study.model_copy(update=canonical)


def _parse_float(text: str) -> float:
    reject_thousands_dot(text)
    return float(text)


def _read_study_file(path: Path, migrate: StudyMigration | None) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=_parse_float)
        settings = Study.normalize_keys(migrate(values) if migrate else values)
    except OSError as error:
        raise InputError(f"Cannot read the study {path}: {error.strerror}. Pass a TOML file.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write key = value, with straight double quotes around strings and "
            'sizes ("325K"), and single quotes around Windows paths.'
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not values:
        raise InputError(f"The study {path} contains no settings. Add some, or omit the file to run the demo.")
    if code_keys := settings.keys() & {"latency", "latency_command"}:
        raise InputError(
            f"{path} sets '{min(code_keys)}', but a study file never runs code. Pass it as --latency-command."
        )
    return {key: _resolve_file_value(path, key, value) for key, value in settings.items()}


def _resolve_file_value(path: Path, key: str, value: Any) -> Any:
    """Return the `value` of `key` in the study file `path`, with paths resolved against the file's directory."""
    match Study.get_spec(key).value_type, value:
        case ValueType.DURATION, int() | float():
            raise InputError(f'{path}: {key} = {value} is ambiguous. Write it with its unit, like "2h" or "40ms".')
        case ValueType.DIRECTORY, str():
            has_control_characters = any(character < " " for character in value)
            if has_control_characters or not value.strip():
                raise InputError(f"{path}: {key} = {value!r} is not a path. Put Windows paths in single quotes.")
            return path.parent / Path(value).expanduser()
        case ValueType.DIRECTORY, list() if value and all(isinstance(entry, str) for entry in value):
            return [_resolve_file_value(path, key, entry) for entry in value]
        case ValueType.DIRECTORY, _:
            raise InputError(f"{path}: {key} = {value!r} is not a path. Expected a directory, or a list of them.")
        case ValueType.MODEL, str() if not value.strip():
            raise InputError(f"{path}: {key} = {value!r} is empty. Name a model, or omit the key.")
        case ValueType.MODEL, str() if value.strip().lower() not in (*INIT_KEYWORDS, *PRETRAINED_ARCHITECTURES):
            return path.parent / Path(value).expanduser()
        case ValueType.ARCHITECTURES_OR_RUNS, _:
            return [
                path.parent / Path(source).expanduser() if is_run_path(source, path.parent) else source
                for source in to_string_list(value)
            ]
    return value


def is_run_path(source: str, base_directory: Path = Path()) -> bool:
    """Return whether the `start_from` entry `source` is a path from `base_directory`, and not an architecture."""
    return "/" in source or "\\" in source or (base_directory / source).is_dir()
