"""Every pair of option values of `search` and of `train` works, or is rejected by a rule that is listed here."""

import inspect
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
from helpers import TESTS_DIRECTORY, get_stable_history, make_photo, save_with_pillow
from pairwise import describe_row, find_errors, generate_rows, list_all_pairs, list_pairs
from pandas.testing import assert_frame_equal

import sr_moo
from sr_moo import InputError
from sr_moo.data.dataset_layout import Pair
from sr_moo.data.task import ImageTask
from sr_moo.images.bicubic import downscale
from sr_moo.images.reading import read_image
from sr_moo.networks.model_file import read_training_metadata, save_model
from sr_moo.networks.tails import get_last_conv
from sr_moo.settings.declarations import EvaluatorSettings, LatencySettings, SearchSettings, TrainingSettings
from sr_moo.settings.presets import PRESETS
from sr_moo.space import kinds_of
from sr_moo.space.pretrained import get_pretrained_path
from sr_moo.training import throughput
from sr_moo.training.recipes import RETRAINING_STEPS

BLOCKS = kinds_of(TESTS_DIRECTORY / "fixtures/blocks.py")  # loaded once, so that their costs are counted once
SPACES = {
    "gated": {"base": "light", "width": [8], "slots": 2, "layers": [1], "kernel": [3]},
    "dense": {"base": "tiny", "kinds": ["S_1_4_8", "G_2_8_8"], "width": [8], "slots": 2},
}
FIRST_BLOCKS = {"gated": "X_1_4_3_8", "dense": "S_1_4_8"}
ARCHITECTURES = {
    "gated": "X_1_4_3_8 width=8 frame=minimal symmetry=8",
    "dense": "S_1_4_8 width=8",
    "SRes": "SRes",
}

# None omits an option. True stands for a value that the test builds, such as a directory.
# Most rows get the first value of a factor, so that is its cheapest.
TRAINING_FACTORS = {
    "train": (True, None, "dataset"),
    "val": (True, None),
    "train_lr": (None, True),
    "val_lr": (None, True),
    "scale": (None, 1, 3),
    "channels": (None, 1),
    "degrade": (None, "noise", "function"),
    "peak": (None, 4095),
    "steps": (2, None),
    "recipe": (None, "paper"),
    "loss": (None, "ssim", "module"),
    "learning_rate": (None, 0.001),
    "batch": (1, 2),
    "patch": (12, 14),
    "val_crops": (1, 2),
    "seed": (None, 7),
    "threads": (1, None),
    "verbose": (False, True),
    "budget": (None, "1ms"),  # always exhausted, so the schedule does not depend on the machine's speed
    "blocks": (None, True),
}
SEARCH_FACTORS = TRAINING_FACTORS | {
    "steps": (2, None, 0),
    "init": ("none", None, "model"),
    "teacher": (None, "good"),
    "callback": (None, True),
    "output_size": (None, "960x540"),
    "study": (None, True),
    "evaluator": (None, True),
    "executor": (None, True),
    "preset": ("demo", "laptop"),
    "space": ("gated", "dense"),
    "objective": (None, "ssim"),
    "objectives": (None, "ssim,trainable", "ssim,latency"),
    "limits": (None, "psnr>1"),
    "max_params": (None, 5000),
    "max_multi_adds": (None, 3_000_000_000),  # admits more than one dense network at x1
    "max_latency": (None, "25ms"),
    "latency": (None, True),
    "latency_command": (None, True),
    "latency_timeout": (None, "1m"),
    "latency_runtime": (None, "torch"),
    "latency_precision": (None, "int8"),
    "latency_device": (None, "cpu"),
    "latency_threads": (None, 3),
    "algorithm": (None, "ga"),
    "elites": (None, 1),
    "mutation": (None, "paper", "random"),
    "population": (2, 3),
    "generations": (1, 2),
    "start_from": (None, "architecture", "run"),
    "final_steps": (0, None, 3),
    "baselines": (0, None),
    "time_limit": (None, "1h"),
}
TRAIN_FACTORS = TRAINING_FACTORS | {
    "architecture": ("gated", "dense", "SRes", None),
    "init": (None, "clean", "noise"),
    "teacher": (None, "good", "bad"),
    "overwrite": (None, True),
}
EXEMPT_OPTIONS = {
    "out": "Every row has its own, which does not exist yet.",
    "device": "It needs a GPU. test_cuda.py and test_devices.py cover it.",
    "workers": "Each process takes seconds to start. test_workers.py covers it, and `executor` shares its code.",
    "scheduler": "It needs a cluster. test_workers.py covers it.",
    "value_range": "It applies only to another tool's ONNX file as the teacher.",
}


def has_latency_objective(row):
    return row["objectives"] == "ssim,latency"


def measures_latency(row):
    return row["max_latency"] or has_latency_objective(row)


def has_external_timer(row):
    return row["latency"] or row["latency_command"]


def has_unused_timer_option(row):
    if row["latency"] and (row["latency_command"] or row["latency_timeout"] or row["latency_threads"]):
        return True
    return has_external_timer(row) and (row["latency_runtime"] or row["latency_device"])


def inherits_weights(row):
    can_inherit = row["space"] == "gated" and row["recipe"] != "paper"
    return row["init"] == "model" or (row["init"] is None and can_inherit)


def has_input_without_lr(row):
    return not row["train_lr"] or (row["val"] and not row["val_lr"])


IMAGE_RULES = {
    "no directory of HR training images": lambda row: not row["train"] and (row["val"] or row["train_lr"]),
    "no directory of HR validation images": lambda row: row["val_lr"] and not row["val"],
    "made by a degradation or read from": lambda row: row["degrade"] and (row["train_lr"] or row["val_lr"]),
    "nothing to restore": lambda row: row["scale"] == 1 and not row["degrade"] and has_input_without_lr(row),
    "neither it nor train can be a dataset": lambda row: row["train"] == "dataset" and row["train_lr"],
    "is for 16-bit files": lambda row: row["peak"] and not row["train"],
}
SEARCH_RULES = IMAGE_RULES | {
    "steps=0 scores inherited weights": lambda row: row["steps"] == 0 and not inherits_weights(row),
    "The teacher is for x2": lambda row: row["teacher"] and row["scale"],
    "when your own function or command measures latency": has_unused_timer_option,
    "without latency_command": lambda row: row["latency_timeout"] and not has_external_timer(row),
    "Omit 'time_limit'": lambda row: row["budget"] and row["time_limit"],
    "'budget' would have no effect": lambda row: row["budget"] and row["evaluator"],
    "requires the algorithm 'ga'": lambda row: row["elites"] and row["algorithm"] != "ga",
    "score as its only objective": lambda row: has_latency_objective(row) and row["algorithm"] == "ga",
    "no effect without latency": lambda row: (
        not measures_latency(row) and any(row[name] for name in LatencySettings.model_fields)
    ),
    "needs the latency runtime onnx": lambda row: row["latency_precision"] and row["latency_runtime"] == "torch",
}


def has_hr_images(row):
    return row["train"] or row["val"] or not (row["teacher"] and row["train_lr"])


def get_degradation(row):
    """Return the given degradation, or else that of `init`, which custom LR images for `train` replace."""
    is_inherited = row["init"] == "noise" and not (row["train_lr"] and has_hr_images(row))
    return row["degrade"] or ("noise" if is_inherited else None)


def adapt_image_rule(is_violated):
    """Adapt the condition `is_violated` to `train`, which may inherit a degradation or have no HR images."""
    return lambda row: has_hr_images(row) and is_violated(row | {"degrade": get_degradation(row)})


TRAIN_RULES = {pattern: adapt_image_rule(is_violated) for pattern, is_violated in IMAGE_RULES.items()} | {
    "no network to train": lambda row: not row["architecture"] and not row["init"],
    "both set the training's length": lambda row: row["budget"] and row["steps"],
    "The teacher is for x2": lambda row: row["teacher"] and row["scale"],
    "The teacher scores": lambda row: row["teacher"] == "bad" and has_hr_images(row),
}
SEARCH_ROWS, INVALID_SEARCH_ROWS = generate_rows(SEARCH_FACTORS, SEARCH_RULES, seed=15)
TRAIN_ROWS, INVALID_TRAIN_ROWS = generate_rows(TRAIN_FACTORS, TRAIN_RULES, seed=2)


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    """Directories PEAK/SPLIT of HR images, and PEAK/SPLIT-xSCALE of their LR images, with noise at x1."""
    root, rng = tmp_path_factory.mktemp("option-images"), np.random.default_rng(0)
    for index, split in enumerate(["train"] * 3 + ["val"]):
        hr = make_photo(index, 48, 54)
        noisy = np.clip(hr + rng.normal(0, 2, hr.shape), 0, 255).astype(np.uint8)
        versions = {split: hr, f"{split}-x1": noisy} | {f"{split}-x{scale}": downscale(hr, scale) for scale in (2, 3)}
        for name, pixels in versions.items():
            save_with_pillow(pixels, root / "None" / name / f"{index}.png")
            (root / "4095" / name).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(root / "4095" / name / f"{index}.tif", pixels.astype(np.uint16) * 16)
    return root


@pytest.fixture(autouse=True)
def short_defaults(monkeypatch):
    """Shorten the default trainings, and make a latency 10 ms per block."""
    for preset in PRESETS.values():
        monkeypatch.setitem(preset, "steps", 1)
    for recipe in RETRAINING_STEPS:
        monkeypatch.setitem(RETRAINING_STEPS, recipe, 3)
    monkeypatch.setattr(throughput, "MIN_STEPS", 2)
    monkeypatch.setattr(throughput, "_WARM_UP_STEPS", 1)
    monkeypatch.setattr(throughput, "_TIMED_STEPS", 1)
    for meter in (sr_moo.Latency, sr_moo.ExternalLatency):
        monkeypatch.setattr(meter, "measure", lambda _, architecture, scale: len(architecture.blocks) / 100)


@pytest.fixture(autouse=True)
def small_sample_dataset(image_root, monkeypatch):
    def list_small_pairs(split):
        return [Pair(path) for path in sorted((image_root / "None" / split).iterdir())]

    monkeypatch.setattr("sr_moo.data.dataset.list_sample_pairs", list_small_pairs)


@pytest.fixture(scope="module")
def earlier_runs(image_root, tmp_path_factory):
    """A finished run for each space, to start from."""
    directories = {name: tmp_path_factory.mktemp(name) for name in SPACES}
    for name, directory in directories.items():
        settings = {"space": SPACES[name] | {"slots": 1}, "population": 2, "generations": 1, "verbose": False}
        with patch("sr_moo.api.search.write_outputs"):  # its plot takes longer than the search
            sr_moo.search(out=directory, evaluator=ConstantEvaluator(), **settings)
    return directories


class ConstantEvaluator:
    scale, steps, seed = 2, 1, 0

    def evaluate(self, request):
        return sr_moo.Evaluation(psnr=30.0)


def add_noise(hr, scale, rng):
    lr = hr.reshape(len(hr) // scale, scale, -1, scale, hr.shape[2]).mean(axis=(1, 3))
    return lr + rng.normal(0, 0.03, lr.shape)


def get_degrade_argument(degrade):
    return add_noise if degrade == "function" else degrade


def build_training_arguments(row, image_root):
    arguments = {name: value for name, value in row.items() if value is not None} | {"device": "cpu"}
    for name in arguments.keys() & {"train", "val", "train_lr", "val_lr"}:
        directory_name = name.replace("_lr", f"-x{row['scale'] or 2}")
        arguments[name] = str(image_root / str(row["peak"]) / directory_name)
    if row["train"] == "dataset":
        arguments["train"] = [read_image(path).color for path in sorted(Path(arguments["train"]).iterdir())]
    if row["degrade"]:
        arguments["degrade"] = get_degrade_argument(row["degrade"])
    if row["loss"] == "module":
        arguments["loss"] = torch.nn.MSELoss()
    if row["blocks"]:
        arguments["blocks"] = BLOCKS
    return arguments


def build_search_arguments(row, model_files, callback):
    """Return the values for those options of `row` that only a search has, and that the test builds."""
    command = [sys.executable, "{model}", *(["{threads}"] if row["latency_threads"] else [])]
    values = {"latency": lambda path: 0.01, "latency_command": command, "callback": callback}
    values["teacher"] = str(model_files["good"])
    values["init"] = str(model_files["gated", "clean"]) if row["init"] == "model" else row["init"]
    return {name: value for name, value in values.items() if row[name]} | {"space": SPACES[row["space"]]}


def run_search(row, image_root, earlier_runs, model_files, directory, callback=print):
    arguments = build_training_arguments(row, image_root) | build_search_arguments(row, model_files, callback)
    arguments["out"] = directory / "run"
    if row["start_from"]:
        sources = FIRST_BLOCKS if row["start_from"] == "architecture" else earlier_runs
        arguments["start_from"] = str(sources[row["space"]])
    if row["evaluator"]:
        names = (arguments.keys() & EvaluatorSettings.model_fields) - {"device"}
        settings = {"steps": 1} | {name: arguments.pop(name) for name in names}
        objective = "ssim" if row["objectives"] else row["objective"]
        arguments["evaluator"] = sr_moo.TorchEvaluator(**settings | {"device": "cpu", "objective": objective})
    if row["study"]:
        names = sorted(
            name
            for name in arguments.keys() & SearchSettings.model_fields
            if isinstance(arguments[name], str | int | float)
        )
        lines = [f"{name} = {json.dumps(arguments.pop(name))}" for name in names]
        lines += ["[space]", *(f"{name} = {json.dumps(value)}" for name, value in arguments.pop("space").items())]
        arguments["study"] = directory / "study.toml"
        arguments["study"].write_text("\n".join(lines))
    with ThreadPoolExecutor(1) as executor:
        return sr_moo.search(**arguments | ({"executor": executor} if row["executor"] else {"workers": 0}))


def assert_task_matches(network, row, expected_degradation):
    task = network.trained_for
    assert (network.scale, network.channels, task.peak) == (row["scale"] or 2, row["channels"] or 3, row["peak"])
    expected_task = ImageTask(task.scale, task.channels, get_degrade_argument(expected_degradation))
    assert task.degrade == expected_task.degrade


def assert_recipe_matches(settings, row):
    assert (settings["recipe batch"], settings["recipe patch"]) == (row["batch"], row["patch"])
    assert settings["recipe loss"].startswith("custom:" if row["loss"] == "module" else row["loss"] or "")


@pytest.mark.parametrize("row", SEARCH_ROWS, ids=[f"row{index}" for index in range(len(SEARCH_ROWS))])
def test_valid_search_options_give_a_usable_run(row, image_root, earlier_runs, model_files, tmp_path):
    print(describe_row(SEARCH_FACTORS, row))
    snapshots = []
    result = run_search(row, image_root, earlier_runs, model_files, tmp_path, snapshots.append)
    front, settings = result.front, result.settings
    assert result.finished and not front.empty and set(result.failures["failure"]) <= {"too slow"}
    assert result.objective.column == ("ssim" if row["objective"] or row["objectives"] else "psnr")
    assert front["params"].max() < (row["max_params"] or np.inf)
    assert front["multi_adds"].max() < (row["max_multi_adds"] or np.inf)
    assert result.history["generation"].max() <= row["generations"] and len(result.history) >= 2
    assert_recipe_matches(settings, row)
    assert row["steps"] in (None, settings["steps"]) and settings["training seed"] == (row["seed"] or 0)
    assert settings.get("learning_rate") == row["learning_rate"] and ("teacher" in settings) == bool(row["teacher"])
    assert ("initial weights" in settings) == inherits_weights(row) or row["evaluator"]
    assert len(snapshots) == (result.history["generation"].max() if row["callback"] else 0)
    assert len(settings["start_from"]) > 0 or not row["start_from"]
    if row["final_steps"] is not None:
        assert result.final_steps == (row["final_steps"] or None)
    if measures_latency(row):
        assert front["latency"].between(0.01, 0.025).all()
        default_meter = "onnx fp32" if has_external_timer(row) else "torch"
        assert settings["latency"].startswith("onnx int8" if row["latency_precision"] else default_meter)
        assert ("960x540" in settings["latency"]) == bool(row["output_size"])
        assert settings["latency_threads"] == (row["latency_threads"] or settings["latency_threads"])

    network = sr_moo.load_model(result.model(), BLOCKS)
    assert str(network.architecture) == front["architecture"][0]
    assert_task_matches(network, row, row["degrade"])
    assert (result.model().name == "best.safetensors") == bool(row["budget"]) == bool(result.best)

    models = {path: path.stat().st_mtime_ns for path in (result.folder / "models").iterdir()}
    resumed = run_search(row, image_root, earlier_runs, model_files, tmp_path)
    assert_frame_equal(get_stable_history(resumed), get_stable_history(result))
    assert resumed.best == result.best
    assert models == {path: path.stat().st_mtime_ns for path in (result.folder / "models").iterdir()}


def test_invalid_search_options_are_rejected_before_anything_is_written(
    image_root, earlier_runs, model_files, tmp_path
):
    for row in INVALID_SEARCH_ROWS:
        print(describe_row(SEARCH_FACTORS, row))
        with pytest.raises(InputError, match="|".join(find_errors(SEARCH_RULES, row))):
            run_search(row, image_root, earlier_runs, model_files, tmp_path)
        assert not (tmp_path / "run").exists()


def test_latency_limit_works_with_a_budget_that_sets_the_steps(image_root, earlier_runs, model_files, tmp_path):
    """Sizing the steps samples networks, which measures latencies before the run's database exists."""
    row = {name: values[0] for name, values in SEARCH_FACTORS.items()}
    result = run_search(
        row | {"budget": "1ms", "max_latency": "15ms", "steps": None}, image_root, earlier_runs, model_files, tmp_path
    )
    assert result.finished and result.front["latency"].tolist() == [0.01] * len(result.front)


@pytest.fixture(scope="module")
def model_files(image_root, tmp_path_factory):
    """Initial models by architecture and degradation, and teachers that are better and worse than bicubic."""
    root, files = tmp_path_factory.mktemp("option-models"), {"good": get_pretrained_path("swift", 2)}
    for name, architecture in ARCHITECTURES.items():
        settings = {"train": image_root / "None/train", "val": image_root / "None/val", "val_crops": 1, "steps": 1}
        files[name, "clean"] = sr_moo.train(architecture, out=root / name, batch=1, patch=12, **settings).path
        network = sr_moo.load_model(files[name, "clean"])
        network.trained_for = ImageTask(degrade="noise")
        files[name, "noise"] = root / f"{name}-noise"
        save_model(network, files[name, "noise"])
    network, files["bad"] = sr_moo.load_model(files["dense", "clean"]), root / "bad"
    with torch.no_grad():
        get_last_conv(network.tail).bias += 0.1
    save_model(network, files["bad"])
    return files


def run_train(row, image_root, model_files, directory):
    arguments = build_training_arguments(row, image_root) | {
        "architecture": ARCHITECTURES.get(row["architecture"]),
        "init": row["init"] and model_files[row["architecture"] or "gated", row["init"]],
        "teacher": row["teacher"] and model_files[row["teacher"]],
    }
    return sr_moo.train(out=directory / "model.safetensors", **arguments)


@pytest.mark.parametrize("row", TRAIN_ROWS, ids=[f"row{index}" for index in range(len(TRAIN_ROWS))])
def test_valid_train_options_give_a_usable_model(row, image_root, model_files, tmp_path):
    print(describe_row(TRAIN_FACTORS, row))
    result = run_train(row, image_root, model_files, tmp_path)
    network, settings = sr_moo.load_model(result.path), read_training_metadata(result.path)["settings"]
    assert_task_matches(network, row, get_degradation(row))
    assert result.architecture.startswith(ARCHITECTURES[row["architecture"] or "gated"].split()[0])
    output = network(torch.full((1, network.channels, 8, 8), 0.5))
    assert output.shape[1:] == (network.channels, 8 * network.scale, 8 * network.scale) and output.isfinite().all()
    assert_recipe_matches(settings, row)

    expected_steps = row["steps"] or (2 if row["budget"] else 3)
    assert [point[0] for point in result.curve] == ([0, expected_steps] if row["init"] else [expected_steps])
    scores = [point[-1] for point in result.curve]
    assert (result.ssim or result.psnr) == (scores[-1] if row["loss"] == "module" else max(scores))
    assert result.validated_against == ("hr" if has_hr_images(row) else "teacher")
    if row["teacher"] and has_hr_images(row):
        assert result.teacher_psnr > result.bicubic_psnr

    assert run_train(row, image_root, model_files, tmp_path).curve == result.curve
    assert list(tmp_path.iterdir()) == [result.path]


def test_invalid_train_options_are_rejected_before_anything_is_written(image_root, model_files, tmp_path):
    for row in INVALID_TRAIN_ROWS:
        print(describe_row(TRAIN_FACTORS, row))
        with pytest.raises(InputError, match="|".join(find_errors(TRAIN_RULES, row))):
            run_train(row, image_root, model_files, tmp_path)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "declared", "factors", "rules", "rows"),
    [
        (sr_moo.search, SearchSettings, SEARCH_FACTORS, SEARCH_RULES, SEARCH_ROWS + INVALID_SEARCH_ROWS),
        (sr_moo.train, TrainingSettings, TRAIN_FACTORS, TRAIN_RULES, TRAIN_ROWS + INVALID_TRAIN_ROWS),
    ],
    ids=["search", "train"],
)
def test_rows_cover_every_option_pair_and_rule(function, declared, factors, rules, rows):
    options = {*inspect.signature(function).parameters, *declared.model_fields} - {"settings"}
    assert options - EXEMPT_OPTIONS.keys() == factors.keys(), "Add a new option to the factors or to EXEMPT_OPTIONS."
    assert set().union(*map(list_pairs, rows)) == set(list_all_pairs(factors))
    assert {pattern for row in rows for pattern in find_errors(rules, row)} == rules.keys()
