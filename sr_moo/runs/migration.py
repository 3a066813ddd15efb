"""Migration of the settings in stored runs, and in their study files, to the current ones."""

from collections.abc import Mapping
from typing import Any

from sr_moo.blocks.registry import get_built_in_types
from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.evaluation.objectives import LATENCY, MULTI_ADDS, PARAMS, PSNR
from sr_moo.settings.declarations import normalize_key
from sr_moo.settings.fields import to_string_list
from sr_moo.space import SearchSpace
from sr_moo.utils.errors import InputError

_LATENCY_FLAG = "latency_objective"
_SPACE_KEY_PREFIX = "space "


def migrate_settings(settings: Mapping[str, Any], default_score: str = PSNR.column) -> dict[str, Any]:
    """Return `settings` with the removed flag `latency_objective` replaced by "latency" in `objectives`.

    `default_score` is the first objective if `settings` name neither `objective` nor `objectives`.
    """
    migrated = dict(settings)
    if migrated.pop(_LATENCY_FLAG, False):
        default_names = [migrated.get("objective") or default_score, PARAMS.column, MULTI_ADDS.column]
        names = [*to_string_list(migrated.get("objectives") or default_names), LATENCY.column]
        migrated["objectives"] = list(map(str, ObjectiveSpec.parse(objectives=",".join(names)).objectives))
    return migrated


def migrate_study_file(values: dict[str, Any], run_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `migrate_settings` to the unvalidated `values` of the study file of the run with `run_settings`."""
    normalized = {normalize_key(key): value for key, value in values.items()}
    if not isinstance(normalized.get(_LATENCY_FLAG), bool):
        return values
    return migrate_settings(normalized, run_settings.get("objective") or PSNR.column)


def is_from_scratch(settings: Mapping[str, Any]) -> bool:
    """Return whether the run with `settings` trains from scratch, as all did before `init`. It resumes that way."""
    return "initial weights" not in settings


def restore_default_space(settings: Mapping[str, Any]) -> SearchSpace | None:
    """Return the space that replaces the preset's when work stored with `settings` is resumed, if any.

    Earlier versions selected the space tiny, small or full implicitly, so the stored study may not name it. A space
    with subspaces surrounds the pretrained models of its version. The presets' other spaces have `same_width`, and need
    no replacement. Custom blocks are omitted from the result, because they are added from the caller's definitions.
    """
    arguments = {
        key.removeprefix(_SPACE_KEY_PREFIX): value
        for key, value in settings.items()
        if key.startswith(_SPACE_KEY_PREFIX)
    }
    if not arguments or (arguments.get("same_width") and "subspaces" not in arguments):
        return None
    arguments.pop("channels", None)  # the evaluator's, which the problem sets
    built_in_names = [name for name in arguments.pop("kinds") if name.partition("_")[0] in get_built_in_types()]
    try:
        # A study of custom blocks alone lists them, which replaces this placeholder.
        return SearchSpace(built_in_names or SearchSpace.from_name("tiny").kinds, **arguments)
    except InputError:  # an option's value that only the custom blocks support
        return None
