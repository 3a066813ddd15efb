"""Initialization of a run directory, and the checks that a search may resume in it."""

import platform
import shlex
from importlib.metadata import version
from typing import Any

import safetensors.numpy

from sr_moo.blocks.verification import compare_settings, get_torch_stamp
from sr_moo.data.sources import serialize_image_setting
from sr_moo.evaluation.capabilities import Abilities, get_evaluator_settings
from sr_moo.problems import SRProblem
from sr_moo.runs.digest_migration import migrate_digests
from sr_moo.runs.metadata import RunMetadata
from sr_moo.runs.result import BASELINES_FILENAME, BEST_MODEL_FILENAME, load_run
from sr_moo.runs.run_store import RunStore
from sr_moo.settings.study import Study
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import RUN_DATABASE, check_creatable

_SUMMARY_FILENAMES = ("front.csv", "history.csv", "pareto.png")
_OUTPUT_NAMES = (*_SUMMARY_FILENAMES, "report.html", "models", "samples.safetensors")
_RECORDED_LIBRARIES = ("sr-moo", "pymoo", "torch", "numpy", "fvcore")
_SAMPLE_CROP_COUNT = 12
_PREPROCESSING_KEYS = ("training images", "validation images", "validation crops")
_PREPROCESSING_HINT = (
    "If the image files are unchanged, this run cannot be resumed, because its scores are no longer comparable: "
    "sr-moo now keeps 16 bits, excludes transparent pixels and constant images, and uses the same validation split "
    "at every scale. "
)
_PSNR_TOLERANCE = 1e-3  # dB, well above the rounding differences between processors


def validate_run_directory(store: RunStore, study: Study) -> None:
    """Raise InputError if a new run of `study` would overwrite a file in the directory of `store`."""
    check_creatable(store.path)
    output_names = list(_OUTPUT_NAMES)
    if study.baselines:
        output_names.append(BASELINES_FILENAME)
    if study.budget:
        output_names.append(BEST_MODEL_FILENAME)
    existing_names = [name for name in output_names if (store.directory / name).exists()]
    if not existing_names or store.find_metadata() is not None:
        return
    if store.path.exists():
        raise store.build_corruption_error(f"it records no search, though {existing_names[0]} exists")
    raise InputError(
        f"{store.directory} is not a run, as it has no {RUN_DATABASE}, and its {existing_names[0]} would be "
        "overwritten. Choose another output directory."
    )


def start_or_resume_run(store: RunStore, study: Study, problem: SRProblem, initial_architectures: list[str]) -> None:
    """Write the metadata of a search of `problem` to `store`, after checking it against any run that is there.

    `initial_architectures` are the texts that the `start_from` of `study` resolved to.
    """
    capabilities = Abilities.from_evaluator(problem.evaluator)
    settings = _collect_settings(study, problem, initial_architectures)
    stored = store.find_metadata()
    unverified_types = _validate_resume(store, stored, settings, capabilities.bicubic_psnr) if stored else []
    store.create()
    if unverified_types:
        migrate_digests(store, problem.space, problem.evaluator.scale, unverified_types)
    if stored and not stored.has_file_digests:
        _record_untracked_files(store)

    versions = list(stored.versions) if stored else []
    current_versions = {"python": platform.python_version(), **{name: version(name) for name in _RECORDED_LIBRARIES}}
    if current_versions not in versions:
        versions.append(current_versions)
    metadata = RunMetadata(
        settings=settings,
        torch_version=get_torch_stamp()["torch"],
        preset=study.preset,
        start_from=stored.start_from if stored else study.start_from,
        images={key: serialize_image_setting(value) for key, value in capabilities.image_settings.items()},
        bicubic_psnr=capabilities.bicubic_psnr,
        bicubic_ssim=capabilities.bicubic_ssim,
        versions=versions,
        finished=False,
        finalists=stored.finalists if stored else None,
        has_file_digests=True,
    )
    if stored is None:  # a resumed run keeps the procedure that it started with
        metadata.continues_training = capabilities.accepts_initial_model
        metadata.source_models = list(capabilities.source_models)
    store.write_metadata(metadata)
    if capabilities.samples is not None and not store.is_intact(store.samples_path):
        # With these crops, the report needs no access to the images.
        store.write_file(store.samples_path, safetensors.numpy.save(capabilities.samples(_SAMPLE_CROP_COUNT)))


def _collect_settings(study: Study, problem: SRProblem, initial_architectures: list[str]) -> dict[str, Any]:
    """Return the settings that must be equal for a resume."""
    evaluator = problem.evaluator
    settings = {
        **study.get_fixed_values(),
        "seed": study.seed,
        "start_from": initial_architectures,
        "latency": problem.latency and problem.latency.name,
        "steps": int(evaluator.steps),
        "training seed": int(evaluator.seed),
        **get_evaluator_settings(evaluator),
        **problem.space.recorded(),
    }
    if problem.latency is not None:
        settings["latency_threads"] = getattr(problem.latency, "threads", None)
    return settings


def _validate_resume(
    store: RunStore, stored: RunMetadata, settings: dict[str, Any], bicubic_psnr: float | None
) -> list[str]:
    """Raise InputError unless scores with `settings` and `bicubic_psnr` are comparable with those of `stored`.

    Return the custom block types whose digests are from another torch version, and so remain unverified.
    """
    # The meter's name, in "latency", includes the thread count wherever that affects a measurement.
    requested = settings | {"latency_threads": stored.settings.get("latency_threads")}
    differences, unverified_types = compare_settings(stored.to_stored(), requested)
    quoted_directory = shlex.quote(str(store.directory.absolute()))
    restart_hint = f"To start from its front, search in the same space with: --start-from {quoted_directory} --out NEW"
    if differences:
        images_differ = any(stored.settings.get(key) != settings.get(key) for key in _PREPROCESSING_KEYS)
        preprocessing_hint = _PREPROCESSING_HINT if stored.is_upgraded and images_differ else ""
        raise InputError(
            f"{store.directory} contains a run with other settings: {differences}. Use its settings to resume it. "
            f"{preprocessing_hint}{restart_hint}"
        )
    if bicubic_psnr is not None and stored.bicubic_psnr and abs(bicubic_psnr - stored.bicubic_psnr) > _PSNR_TOLERANCE:
        raise InputError(
            f"{store.directory} cannot be resumed, because its scores are no longer comparable: this version of "
            f"sr-moo validates on other crops, where bicubic scores {bicubic_psnr:.3f} dB, and the run recorded "
            f"{stored.bicubic_psnr:.3f} dB. {restart_hint}"
        )
    return unverified_types


def _record_untracked_files(store: RunStore) -> None:
    """Record the current digests of the files that a run of format 1 or 2, which stored no digests, has written."""
    paths = [store.samples_path, *(store.directory / name for name in _SUMMARY_FILENAMES)]
    if store.models_directory.exists():
        paths += map(store.get_model_path, load_run(store.directory).search_front["id"])
        paths += store.models_directory.glob("*-final-*")
    for path in paths:
        store.record_digest(path, path.read_bytes() if path.is_file() else b"")
