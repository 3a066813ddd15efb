"""Backward compatibility with files from released versions, which tests/fixtures/README.md describes."""

import json
import shutil
import zlib

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import TESTS_DIRECTORY, make_photo, save_with_pillow
from pandas.testing import assert_frame_equal
from PIL import Image

import sr_moo
from sr_moo import Evaluation, InputError
from sr_moo.networks.model_file import read_tensor_file, read_training_metadata
from sr_moo.problems import SRProblem
from sr_moo.reports.tables import format_networks_csv
from sr_moo.runs.genes import get_gene_columns
from sr_moo.training.loop import Trainer

pytestmark = pytest.mark.plots

FIXTURES = TESTS_DIRECTORY / "fixtures"
BLOCKS = FIXTURES / "blocks.py"
OUTPUTS = safetensors.torch.load_file(FIXTURES / "outputs.safetensors")
TRAINING = {"batch": 2, "patch": 12, "val_crops": 1, "device": "cpu", "threads": 1, "verbose": False}
MIX_CORRECTION = 8 * 8 * (360 * 640 - 640)  # the release counted `weight @ x` for one row of the image

FORMAT_3 = FIXTURES / "format-3"
FORMAT_3_RESULTS = json.loads((FORMAT_3 / "expected.json").read_text())
FORMAT_3_OUTPUTS = safetensors.torch.load_file(FORMAT_3 / "outputs.safetensors")
SEEDED_SEARCHES = json.loads((FIXTURES / "seeded-searches.json").read_text())
GATED = "X_1_2_3_8 L_1_1_8 width=8 tail=lean skip=bicubic frame=minimal symmetry=4"
PSNR_TOLERANCE = 0.005  # dB, for training steps that another processor rounds differently
NEW_TRAINING_TOLERANCE = 0.04  # dB; a training from step 0 moved by 0.014 with SSE4 kernels


def write_edited_blocks(tmp_path, old, new):
    assert old in BLOCKS.read_text()
    (tmp_path / "edited.py").write_text(BLOCKS.read_text().replace(old, new))
    return tmp_path / "edited.py"


@pytest.fixture
def custom_block_run(tmp_path, monkeypatch):
    """The run directory, and a function that resumes it with the latency meter mocked as the recorded one."""
    directory = shutil.copytree(FIXTURES / "run-v2-own", tmp_path / "run")
    monkeypatch.setattr(sr_moo.Latency, "name", "the sample's processor")
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda *_: 0.5)

    def resume(blocks=BLOCKS, **overrides):
        return sr_moo.search(
            directory / "study.toml", out=directory, blocks=blocks, workers=0, verbose=False, **overrides
        )

    return directory, resume


def test_model_with_every_dense_block_reproduces_its_output():
    expected = safetensors.torch.load_file(FIXTURES / "model-v1-output.safetensors")
    torch.testing.assert_close(
        sr_moo.load_model(FIXTURES / "model-v1.safetensors")(expected["image"]), expected["output"]
    )


@pytest.mark.parametrize("name", sorted(OUTPUTS.keys() - {"image", "noise"}))
def test_model_reproduces_its_output(name):
    network = sr_moo.load_model(FIXTURES / name, BLOCKS)
    noise = [OUTPUTS["noise"]] if network.noise_channels else []
    torch.testing.assert_close(network(OUTPUTS["image"], *noise), OUTPUTS[name])


@pytest.mark.parametrize(("name", "best_id"), [("run-v1", 2), ("run-v2", 3), ("run-v2-own", 4)])
def test_run_reproduces_its_tables_models_and_report(name, best_id, tmp_path):
    result = sr_moo.load_run(shutil.copytree(FIXTURES / name, tmp_path / name))
    for table, file in ((result.history, "history.csv"), (result.front, "front.csv")):
        released_columns = table.drop(columns=["trainable", *get_gene_columns(result.history)])
        assert format_networks_csv(released_columns) == (FIXTURES / name / file).read_text()
        assert table["trainable"].equals(table["params"])
    assert result.finished and result.pick()["id"] == best_id
    for row in result.front.itertuples():
        assert str(sr_moo.load_model(result.model_path(row.id), BLOCKS).architecture) == row.architecture
    page = sr_moo.report(result, blocks=BLOCKS).read_text()
    assert "Effective filters" in page and all(text.split(" width")[0] in page for text in result.front["architecture"])


@pytest.mark.parametrize("name", ["run-v1", "run-v2"])
def test_run_resumes_unchanged_and_can_be_extended(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    stored = sr_moo.load_run(directory)
    resumed = sr_moo.search(directory / "study.toml", out=directory, workers=0)
    assert_frame_equal(resumed.front, stored.front)
    extended = sr_moo.search(directory / "study.toml", out=directory, generations=3, workers=0)
    assert format_networks_csv(extended.history).startswith(format_networks_csv(stored.history))
    assert len(extended.history) > len(stored.history) and extended.failures.empty


def test_run_with_custom_blocks_keeps_its_results_under_new_digests(custom_block_run, tmp_path, caplog):
    directory, resume = custom_block_run
    stored = sr_moo.load_run(directory).history
    stored["multi_adds"] += MIX_CORRECTION * stored["architecture"].str.count("Mix")
    assert_frame_equal(resume().history, stored)
    assert "1 stored model(s) reproduce their outputs. No stored model contains Gated_3_8, Gated_5_8." in caplog.text
    caplog.clear()
    extended = resume(generations=3).history
    assert format_networks_csv(extended).startswith(format_networks_csv(stored)) and len(extended) > len(stored)
    assert "another torch" not in caplog.text
    with pytest.raises(InputError, match="the definition of Gated was"):
        resume(write_edited_blocks(tmp_path, "sigmoid", "tanh"))


@pytest.mark.parametrize(
    ("old", "new", "evidence"),
    [
        ("x + (self.weight", "x - (self.weight", "4.safetensors does not reproduce its stored outputs"),
        ("groups=width", "groups=2", "parameter count of .* was 3260 and is now"),
    ],
)
def test_run_with_changed_blocks_is_rejected_and_not_modified(old, new, evidence, custom_block_run, tmp_path):
    directory, resume = custom_block_run
    before = sr_moo.load_run(directory)
    with pytest.raises(InputError, match=evidence):
        resume(write_edited_blocks(tmp_path, old, new))
    assert sr_moo.load_run(directory).settings == before.settings
    assert_frame_equal(sr_moo.load_run(directory).history, before.history)


def test_finished_training_with_custom_blocks_is_recognized(tmp_path):
    out = shutil.copy(FIXTURES / "models/own.safetensors", tmp_path / "model")
    result = sr_moo.train("Gated_3_8 Mix_8 width=8", out=out, blocks=BLOCKS, steps=30, **TRAINING)
    metadata = read_training_metadata(FIXTURES / "models/own.safetensors")
    assert (result.seconds, result.psnr) == (metadata["seconds"], metadata["curve"][0][1])
    with pytest.raises(InputError, match="another definition"):
        changed = write_edited_blocks(tmp_path, "sigmoid", "tanh")
        sr_moo.train("Gated_3_8 Mix_8 width=8", out=out, blocks=changed, steps=30, **TRAINING)


def test_checkpoint_with_a_custom_block_resumes_unless_the_block_changed(tmp_path, caplog):
    header, _ = read_tensor_file(
        "checkpoint", shutil.copy(FIXTURES / "own-unfinished.checkpoint", tmp_path / "model.checkpoint")
    )

    def resume_training(blocks):
        return sr_moo.train("Gated_3_8 width=4", out=tmp_path / "model", blocks=blocks, steps=205, **TRAINING)

    for change in (("sigmoid", "tanh"), ("groups=width", "groups=2")):
        with pytest.raises(InputError, match="the definition of Gated was"):
            resume_training(write_edited_blocks(tmp_path, *change))
    (stored, (last, psnr)) = resume_training(BLOCKS).curve
    assert [list(stored)] == header["curve"] and last == 205 and psnr == pytest.approx(stored[1], abs=0.1)
    assert "Its weights reproduce the stored PSNR" in caplog.text


def test_comparison_with_custom_blocks_can_be_repeated(tmp_path, caplog):
    directory = shutil.copytree(FIXTURES / "comparison-own", tmp_path / "comparison")
    space = {"kinds": ["Gated", "Mix", "S_2_4_8"], "width": 8, "slots": 2}
    settings = {"preset": "demo", "space": space, "algorithm": "nsga2", "population": 2, "steps": 4, **TRAINING}
    settings |= {"out": directory, "evaluations": 2, "seeds": 1, "workers": 0}
    assert sr_moo.compare(blocks=BLOCKS, **settings).trials["psnr"].notna().all()
    assert "networks with your blocks are trained again" in caplog.text
    with pytest.raises(InputError, match="the definition of Gated was"):
        sr_moo.compare(blocks=write_edited_blocks(tmp_path, "sigmoid", "tanh"), **settings)


@pytest.fixture
def first_steps(monkeypatch):
    """The step from which each `Trainer` first ran, in order. A restart would give the same scores as a resume."""
    step_by_trainer, steps_until = {}, Trainer.iterate_until

    def record_first_step(trainer, stop):
        step_by_trainer.setdefault(trainer, trainer.step)
        return steps_until(trainer, stop)

    monkeypatch.setattr(Trainer, "iterate_until", record_first_step)
    return step_by_trainer.values()


def resume_search(directory, images):
    return sr_moo.search(directory / "study.toml", out=directory, workers=0, verbose=False, **images)


def compute_output(model):
    return sr_moo.load_model(model)(FORMAT_3_OUTPUTS["image"])


@pytest.mark.parametrize("name", sorted(name for name in FORMAT_3_OUTPUTS if name.startswith("budget-run/")))
def test_gated_model_reproduces_its_output(name):
    torch.testing.assert_close(compute_output(FORMAT_3 / name), FORMAT_3_OUTPUTS[name])


def test_budget_run_reproduces_its_tables_best_model_and_report(images, tmp_path):
    result = sr_moo.load_run(shutil.copytree(FORMAT_3 / "budget-run", tmp_path / "run"))
    expected = FORMAT_3_RESULTS["budget-run"]
    for name in ("history", "front", "baselines"):
        released_columns = getattr(result, name).drop(columns=get_gene_columns(result.history))
        assert format_networks_csv(released_columns) == (result.folder / f"{name}.csv").read_text()
    assert result.finished and result.best.items() >= expected["best"].items()
    assert result.model() == result.folder / "best.safetensors"
    assert sr_moo.evaluate(result.folder, images["val"]).datasets[0].psnr == pytest.approx(expected["psnr"], abs=1e-3)
    page = sr_moo.report(result).read_text(encoding="utf-8")
    assert "Effective filters" in page and f"after {result.best['steps']:,} steps" in page


def test_finished_budget_run_resumes_without_training(images, first_steps, tmp_path):
    stored = sr_moo.load_run(shutil.copytree(FORMAT_3 / "budget-run", tmp_path / "run"))
    resumed = resume_search(stored.folder, images)
    assert not first_steps and not list(stored.folder.rglob("*.kept-*"))
    assert_frame_equal(resumed.history, stored.history)
    assert_frame_equal(resumed.front, stored.front)
    assert resumed.finished and resumed.best.items() >= stored.best.items() and resumed.versus == stored.versus
    assert resumed.model().read_bytes() == (FORMAT_3 / "budget-run/best.safetensors").read_bytes()


def test_unfinished_run_resumes_to_the_released_result(images, first_steps, tmp_path):
    stored = sr_moo.load_run(shutil.copytree(FORMAT_3 / "unfinished-run", tmp_path / "run"))
    (checkpoint,) = stored.folder.glob("checkpoints/*")
    checkpoint_step = read_tensor_file("checkpoint", checkpoint)[0]["step"]
    resumed = resume_search(stored.folder, images)
    assert not stored.finished and resumed.finished
    assert next(iter(first_steps)) == checkpoint_step > 0
    retained = resumed.history[resumed.history["id"].isin(stored.history["id"])]
    assert_frame_equal(retained.reset_index(drop=True), stored.history)
    history, front = (pd.DataFrame(FORMAT_3_RESULTS["unfinished-run"][name]) for name in ("history", "front"))
    assert_frame_equal(resumed.history[history.columns], history, rtol=0, atol=NEW_TRAINING_TOLERANCE)
    # Networks 4 and 5 cost the same and are within that tolerance, so either may be the front's third member.
    assert_frame_equal(resumed.front[front.columns][:2], front[:2], rtol=0, atol=NEW_TRAINING_TOLERANCE)
    assert resumed.front["id"][2:].tolist() in ([4], [5])


def test_gated_checkpoint_resumes_to_the_released_weights(images, first_steps, tmp_path):
    shutil.copy(FORMAT_3 / "gated.checkpoint", tmp_path)
    result = sr_moo.train(GATED, out=tmp_path / "gated", steps=50, **images, **TRAINING)
    assert list(first_steps) == [30]
    np.testing.assert_allclose(result.curve, FORMAT_3_RESULTS["gated.checkpoint"]["curve"], rtol=0, atol=PSNR_TOLERANCE)
    torch.testing.assert_close(compute_output(result.path), FORMAT_3_OUTPUTS["gated.checkpoint"], rtol=0, atol=1e-3)


def test_cached_evaluations_are_returned_without_training(images, first_steps, tmp_path):
    cache = shutil.copytree(FORMAT_3 / "cache", tmp_path / "cache")
    settings = {key: value for key, value in TRAINING.items() if key != "verbose"}
    problem = SRProblem(
        sr_moo.TorchEvaluator(cache=cache, steps=12, init="none", **images, **settings), "light", workers=0
    )
    for text, expected in FORMAT_3_RESULTS["cache"].items():
        (evaluation,) = problem.runner.evaluate([sr_moo.Architecture.parse(text)])
        assert {"psnr": evaluation.psnr, "credits": list(evaluation.credits), "seconds": evaluation.seconds} == expected
    assert not first_steps


@pytest.mark.parametrize("name", ["gated-fp32.onnx", "gated-int8.onnx"])
def test_onnx_file_reproduces_its_score_and_image(name, images, tmp_path):
    scores = sr_moo.evaluate(FORMAT_3 / name, images["val"])
    assert scores.datasets[0].psnr == pytest.approx(FORMAT_3_RESULTS[name]["psnr"], abs=PSNR_TOLERANCE)
    assert (scores.scale, scores.cost.params, scores.trainable) == (2, 1556, 389)
    sr_moo.upscale(
        FORMAT_3 / name, save_with_pillow(make_photo(7, 10, 12), tmp_path / "input.png"), tmp_path / "output.png"
    )
    with Image.open(tmp_path / "output.png") as output:
        np.testing.assert_allclose(np.array(output, int), FORMAT_3_OUTPUTS[name].int(), rtol=0, atol=1)


class ChecksumEvaluator:
    """An evaluator that scores by size and by checksums of the architecture, identically on every machine."""

    scale, steps, seed = 2, 1, 0

    def evaluate(self, request):
        network = request.architecture
        credits = [zlib.crc32(block.name.encode()) / 2**32 / 10 for block in network.blocks]
        noise = zlib.crc32(str(network).encode()) / 2**32 / 100
        params = network.cost(self.scale).params
        return Evaluation(psnr=30 + params / (params + 20_000) + sum(credits) + noise, credits=credits)


@pytest.mark.parametrize("name", SEEDED_SEARCHES)
def test_seeded_search_reproduces_its_stored_history(name, tmp_path):
    stored = SEEDED_SEARCHES[name]
    result = sr_moo.search(out=tmp_path, evaluator=ChecksumEvaluator(), verbose=False, **stored["settings"])
    assert result.history["architecture"].tolist() == stored["architectures"]
    assert result.history["generation"].tolist() == stored["generations"]
    assert result.front["id"].tolist() == stored["front"]
