"""`TorchEvaluator` with inherited weights, a continued training and a teacher."""

import pickle
import shutil
from dataclasses import replace

import pytest
import torch

import sr_moo
from sr_moo import InputError
from sr_moo.evaluation import Request
from sr_moo.evaluation.capabilities import get_evaluator_settings
from sr_moo.networks import build_network, save_model
from sr_moo.networks.model_file import compute_weights_digest, read_training_metadata
from sr_moo.networks.weight_inheritance import InitialModel
from sr_moo.space import Architecture, pretrained
from sr_moo.training import checkpoint, domain_adaptation, loop
from sr_moo.training.evaluator import TorchEvaluator

SWIFT = Architecture.parse("swift")
PHOTOS = {"train": None, "val": None, "patch": 24, "val_crops": 4}  # the built-in ones
PRUNED = Architecture.parse("L_1_1_16 L_2_3_16 width=16 frame=minimal")


@pytest.fixture
def build_evaluator(quick_settings):
    return lambda **overrides: TorchEvaluator(**quick_settings | overrides)


@pytest.fixture
def trainers(monkeypatch):
    """The list of all trainers that the test builds."""
    built, initialize = [], loop.Trainer.__init__

    def record_trainer(self, *arguments, **keywords):
        initialize(self, *arguments, **keywords)
        built.append(self)

    monkeypatch.setattr(loop.Trainer, "__init__", record_trainer)
    return built


def load_result(evaluation):
    return InitialModel.deserialize(evaluation.model, None, ())


def test_zero_steps_score_the_parent_itself(build_evaluator):
    evaluator, parent = build_evaluator(steps=0), sr_moo.load_model("swift")
    evaluation = evaluator(SWIFT)
    assert evaluation.psnr == evaluator.crops.compute_psnr(parent)
    assert load_result(evaluation).digest == compute_weights_digest(parent)
    assert evaluator.get_parent(SWIFT) == load_result(evaluation).provenance["parent"] == "swift"
    cost = sr_moo.networks.count_cost(parent)
    assert (evaluation.params, evaluation.multi_adds) == (cost.params, cost.multi_adds)


def test_inherited_weights_do_not_depend_on_the_seed(build_evaluator):
    evaluator, grown = build_evaluator(), replace(SWIFT, width=20)
    assert len({load_result(evaluator.evaluate(Request(grown, 0, seed))).digest for seed in (0, 1)}) == 1


@pytest.mark.parametrize("task", [{}, {"degrade": "noise=25"}, {"degrade": "noise=25", "scale": 1, "channels": 1}])
def test_inheriting_beats_training_from_scratch(build_evaluator, task):
    inheriting, from_scratch = (build_evaluator(**PHOTOS, **task, init=init)(SWIFT) for init in ("auto", "none"))
    assert inheriting.psnr > from_scratch.psnr


def test_shrinking_the_gate_weights_preserves_the_function():
    network, image = sr_moo.load_model("pico"), torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    expected, norm = network(image), network.blocks[0][0].widen.weight.norm().item()
    domain_adaptation._shrink_gate_weights(network)
    assert network.blocks[0][0].widen.weight.norm() < 0.9 * norm
    torch.testing.assert_close(network(image), expected, atol=1e-3, rtol=0)


def test_only_inheriting_changes_the_cache_key(build_evaluator):
    inheriting, from_scratch = (get_evaluator_settings(build_evaluator(init=init)) for init in ("auto", "none"))
    assert inheriting.pop("initial weights") and inheriting == from_scratch
    paper = build_evaluator(recipe="paper")
    assert not paper.inherits and paper.get_parent(SWIFT) is None and "initial weights" not in paper.settings


def test_cache_key_changes_with_a_pretrained_file(build_evaluator, tmp_path, monkeypatch):
    settings = build_evaluator().settings
    shutil.copytree(pretrained.PRETRAINED_DIRECTORY, tmp_path / "trained")
    monkeypatch.setattr(pretrained, "PRETRAINED_DIRECTORY", tmp_path / "trained")
    assert build_evaluator().settings == settings
    save_model(build_network(SWIFT), pretrained.get_pretrained_path("swift", 2))
    assert build_evaluator().settings != settings


def test_network_without_a_parent_trains_as_from_scratch(build_evaluator):
    inheriting, from_scratch = (build_evaluator(init=init)("S_2_8_8 width=8") for init in ("auto", "none"))
    assert inheriting == from_scratch and len(inheriting.credits) == 1


def test_worker_needs_no_access_to_the_file_of_a_parent(build_evaluator, tmp_path):
    path, parent = tmp_path / "parent.safetensors", build_network(PRUNED)
    save_model(parent, path)
    evaluator = pickle.loads(pickle.dumps(original := build_evaluator(init=path, steps=0)))
    path.unlink()
    assert evaluator.get_parent(SWIFT) == str(path) and evaluator.parent_architectures == [str(PRUNED)]
    assert evaluator.settings["initial weights"] == compute_weights_digest(parent)
    assert evaluator(PRUNED).psnr == original.crops.compute_psnr(parent)


@pytest.mark.parametrize("init", ["auto", "none"])
def test_continued_training_improves_on_new_patches(build_evaluator, trainers, init):
    evaluator = build_evaluator(init=init)
    evaluations = [evaluator(PRUNED)]
    for _ in range(2):
        evaluations.append(evaluator.evaluate(Request(PRUNED, 50, 0, "final", initial_model=evaluations[-1].model)))
    assert evaluations[0].psnr < evaluations[1].psnr <= evaluations[2].psnr
    assert len({trainer.seed for trainer in trainers}) == 3
    first, last = load_result(evaluations[0]), load_result(evaluations[2])
    assert last.steps == first.steps + 100 and last.provenance == first.provenance


def test_interrupted_candidate_resumes_to_the_same_weights(build_evaluator, trainers, tmp_path, monkeypatch):
    evaluator, request = build_evaluator(), Request(PRUNED, 12, 0, checkpoint=tmp_path / "checkpoint")
    expected = evaluator.evaluate(replace(request, checkpoint=None))
    monkeypatch.setattr(checkpoint.Checkpointer, "is_save_due", lambda self: self._trainer.step == 5)
    evaluator.evaluate(request)
    steps, take_step = [], loop.Trainer._take_step
    monkeypatch.setattr(loop.Trainer, "_take_step", lambda *inputs: steps.append(None) or take_step(*inputs))
    assert evaluator.evaluate(request).model == expected.model and len(steps) == 7
    assert compute_weights_digest(trainers[-1].network) == compute_weights_digest(trainers[0].network)


@pytest.mark.parametrize("learning_rate", [0.3, 1])
def test_harmful_training_returns_the_starting_weights(build_evaluator, learning_rate):
    first = build_evaluator()(SWIFT)
    evaluator = build_evaluator(learning_rate=learning_rate)
    continued = evaluator.evaluate(Request(SWIFT, 12, 0, "final", initial_model=first.model))
    assert continued.psnr == first.psnr and load_result(continued).digest == load_result(first).digest


def test_learning_rate_rises_with_pruning_and_with_the_domain_shift(build_evaluator, trainers):
    evaluator = build_evaluator(**PHOTOS, steps=1)
    evaluator(SWIFT)
    evaluator(PRUNED)
    build_evaluator(**PHOTOS, steps=1, degrade="noise=25")(SWIFT)
    intact_rate, pruned_rate, noise_rate = (trainer.recipe.shampoo_rate for trainer in trainers)
    assert intact_rate < pruned_rate < noise_rate / 2


def test_train_keeps_the_learning_rate_and_parent_of_a_candidate(build_evaluator, quick_settings, tmp_path):
    (tmp_path / "candidate").write_bytes(build_evaluator(degrade="noise=25")(SWIFT).model)
    settings = quick_settings | {"init": tmp_path / "candidate", "out": tmp_path / "final", "verbose": False}
    result = sr_moo.train(**settings)
    metadata = read_training_metadata(result.path)
    assert metadata["parent"] == "swift" and metadata["settings"]["adaptation"] == [1, 12]
    assert sr_moo.train(**settings) == result


def test_teacher_replaces_the_targets_and_enters_the_cache_key(build_evaluator):
    taught, untaught = build_evaluator(teacher="swift", init="none"), build_evaluator(init="none")
    assert taught.settings.keys() - untaught.settings.keys() == {"teacher"}
    evaluation = taught(PRUNED)
    assert evaluation.psnr != untaught(PRUNED).psnr
    assert load_result(evaluation).provenance == {"teacher name": "swift"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0, "init": "none"}, "steps=0 scores inherited weights"),
        ({"init": "missing.safetensors"}, "no model file missing.safetensors"),
        ({"value_range": "0..255"}, "describes a teacher"),
        ({"teacher": pretrained.get_pretrained_path("swift", 3)}, "teacher is for x3"),
    ],
)
def test_invalid_settings_are_rejected(build_evaluator, settings, message):
    with pytest.raises(InputError, match=message):
        build_evaluator(**settings)


def test_unsuitable_models_are_rejected(build_evaluator, tmp_path):
    save_model(build_network("S_2_8_8 width=8"), tmp_path / "dense")
    with pytest.raises(InputError, match="a model with frame=minimal"):
        build_evaluator(init=tmp_path / "dense")
    with pytest.raises(InputError, match="initial_model must be 'L_1_1_16"):
        build_evaluator().evaluate(Request(PRUNED, 1, 0, initial_model=(tmp_path / "dense").read_bytes()))
