"""Objectives and limits by name, and options that evolve."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import FakeEvaluator, format_cli_options
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.population import Population
from pymoo.optimize import minimize

import sr_moo
from sr_moo import Evaluation, InputError, SearchSpace
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedMutation, RandomMutation
from sr_moo.problems import SRProblem
from sr_moo.reports import plot_front
from sr_moo.reports.tables import format_front_table
from sr_moo.settings.study import build_study
from sr_moo.space import Budget
from sr_moo.space.genome import candidate_of

pytestmark = pytest.mark.plots

BLOCK_NAMES = ["S_2_16_16", "S_2_8_8", "S_2_12_12", "G_4_32_32"]
MIXED_SPACE = SearchSpace(
    BLOCK_NAMES,
    slots=3,
    min_active=1,
    width=[8, 12, 32],
    tail=["lean", "muxout"],
    frame=["full", "minimal"],
    symmetry=[1, 8],
)


class EnergyEvaluator(FakeEvaluator):
    """An evaluator with no PSNR. Depth lowers its error, and increases its energy."""

    def evaluate(self, request):
        evaluation = super().evaluate(request)
        depth = len(request.architecture.blocks)
        return Evaluation(
            credits=evaluation.credits, metrics={"error": 40 - evaluation.psnr, "energy": 2.0 * depth, "fps": 1 / depth}
        )


def run_search(out, evaluator, **settings):
    return sr_moo.search(
        out=out, evaluator=evaluator, verbose=False, **{"space": "tiny", "population": 6, "generations": 3} | settings
    )


def test_equivalent_spellings_of_limits_give_the_same_settings():
    spellings = (
        ["trainable<10K", "latency<0.05ms", "fps>.5", "multi-adds<74G"],
        ["fps > 0.50", "Trainable < 10,000", "latency<0.00005s", "multi_adds<7.4e10"],
    )
    first, second = (build_study(None, {"limits": limits}) for limits in spellings)
    assert first.get_fixed_values() == second.get_fixed_values()
    assert {limit.bound for limit in first.goals.limits} == {10_000, 5e-5, 0.5, 74e9}


def test_custom_metrics_determine_the_front_limits_pick_and_report(tmp_path, cli):
    settings = {"objectives": ["error", "energy (mJ)"], "limits": "fps>0.3", "final_steps": 2}
    result = run_search(tmp_path, EnergyEvaluator(), **settings)
    history, front = result.history, result.front
    assert (history["energy"] == 8).any() and history["psnr"].isna().all()
    best = history[history["energy"] < 8].groupby("energy")["error"].min()
    assert dict(front[["energy", "error"]].values) == dict(best[best == best.cummin()]) and len(front) > 1
    assert front["error"].is_monotonic_increasing and front["search_error"].equals(front["error"])
    assert result.pick()["error"] == best.min() and result.pick(limits=["energy<3"])["error"] == best[2]
    assert json.loads(cli("pick", tmp_path, "--limits", "energy < 3", "--json").stdout)["fps"] == 1
    ax = plot_front(result, x="energy")
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale()) == ("energy (mJ)", "error", "linear")
    assert "<th>energy</th>" in sr_moo.report(result).read_text()
    resumed = run_search(tmp_path, evaluator := EnergyEvaluator(), **settings | {"objectives": "error, energy(mJ)"})
    assert resumed.front.equals(front) and not evaluator.calls
    with pytest.raises(InputError, match="objectives was"):
        run_search(tmp_path, EnergyEvaluator(), **settings | {"objectives": "error,max:fps"})


class DeviceEvaluator(FakeEvaluator):
    """An evaluator that returns a latency of 10 ms per block, and any `extra_metrics`."""

    def __init__(self, offers=None, **extra_metrics):
        super().__init__()
        self.offers, self.extra_metrics = offers, extra_metrics

    def evaluate(self, request):
        metrics = {"latency": len(request.architecture.blocks) / 100, **self.extra_metrics}
        return replace(super().evaluate(request), metrics=metrics)


def count_blocks(rows):
    return [len(sr_moo.Architecture.parse(text).blocks) for text in rows["architecture"]]


def test_offered_latency_replaces_the_meter(tmp_path, monkeypatch):
    monkeypatch.delattr(sr_moo.Latency, "measure")
    settings = {"objectives": "psnr,latency", "max_latency": "35ms", "final_steps": 2}
    evaluator = DeviceEvaluator(offers=("psnr", "latency"))
    result = run_search(tmp_path / "run", evaluator, **settings)
    assert result.failures.empty and (result.history["latency"] * 100).tolist() == count_blocks(result.history)
    assert max(count_blocks(result.history)) == 4 and max(count_blocks(result.front)) == 3
    assert count_blocks(result.pick(max_latency="25ms").to_frame().T) == [2]
    with pytest.raises(InputError, match="'latency_threads' would have no effect"):
        run_search(tmp_path / "other", evaluator, latency_threads=1, **settings)


@pytest.mark.parametrize("objectives", ["psnr,params", "psnr,latency"])
def test_undeclared_latency_is_used(tmp_path, monkeypatch, caplog, objectives):
    monkeypatch.setattr(sr_moo.Latency, "measure", lambda *_: 7.0)
    result = run_search(tmp_path, DeviceEvaluator(), objectives=objectives, generations=2)
    assert result.failures.empty and (result.history["latency"] * 100).tolist() == count_blocks(result.history)
    assert caplog.text.count("replaces the value measured") == ("latency" in objectives)


def test_metrics_with_reserved_or_invalid_names_are_stored(tmp_path):
    evaluator = DeviceEvaluator(**{"trainable": 77, "seconds": 1234, "val/loss": 0.5})
    row = run_search(tmp_path, evaluator, generations=1).pick()
    assert row[["trainable", "evaluator_seconds", "evaluator_val_loss"]].tolist() == [77, 1234, 0.5]
    assert row["seconds"] != 1234


def test_problem_returns_its_objectives_in_order_and_with_their_signs():
    problem = SRProblem(
        EnergyEvaluator(), MIXED_SPACE, objectives=["max:fps", "trainable", "energy"], limits=["energy<3"]
    )
    texts = "S_2_8_8 width=8 symmetry=8", "S_2_8_8 S_2_8_8 width=12"
    objectives, violations = problem.evaluate(np.array(list(map(MIXED_SPACE.encode, texts))))
    first, second = (sr_moo.Architecture.parse(text).trainable(2) for text in texts)
    assert objectives.tolist() == [[-1, first, 2], [-0.5, second, 4]] and (violations[:, 0] > 0).tolist() == [
        False,
        True,
    ]


def test_comparison_uses_the_objectives(tmp_path):
    settings = {
        "objectives": "error,energy",
        "space": "tiny",
        "population": 4,
        "evaluations": 8,
        "seeds": 1,
        "methods": [],
    }
    result = sr_moo.compare(out=tmp_path, evaluator=EnergyEvaluator(), verbose=False, **settings)
    errors = result.trials.query("algorithm == 'ga' and method == 'guided'")["error"]
    assert result.table("ga").loc["guided", "final"] == -errors.min() and 0 < result.table().loc["guided", "final"] <= 1


def test_real_training_supports_both_scores_and_every_image_setting(quick_settings, tmp_path, cli):
    settings = quick_settings | {"steps": "0.004K", "population": 2, "generations": 1, "workers": 0, "final_steps": 0}
    settings |= {
        "objectives": "PSNR,ssim,trainable",
        "scale": "x1",
        "channels": 1,
        "degrade": "noise",
        "recipe": "FAST",
    }
    assert "SSIM" in cli("search", "--out", tmp_path, "--space", "tiny", *format_cli_options(settings)).stdout
    result = sr_moo.load_run(tmp_path)
    assert result.history["ssim"].between(0.1, 1).all() and result.settings["recipe loss"] == "luma"
    assert "Crops by bicubic" in sr_moo.report(result).read_text()
    cli("train", "--from", tmp_path, "--out", tmp_path / "model", "--steps", 1, "--val-crops", 1, "--recipe", "FAST")
    for path in (result.model_path(result.front["id"][0]), tmp_path / "model"):
        task = sr_moo.load_model(path).trained_for
        assert (task.scale, task.channels, task.degrade) == (1, 1, sr_moo.Degradation.parse("noise"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objectives": ["psnr", "parms"]}, "does not measure 'parms'. Did you mean 'params'"),
        ({"objectives": "params,psnr"}, "first objective must be a score"),
        ({"objectives": "psnr,max:params"}, "has the wrong direction"),
        ({"objectives": "psnr,<b>"}, "cannot name an objective"),
        ({"objectives": "psnr,params", "objective": "ssim"}, "Keep one"),
        ({"limits": "ssim"}, "is not a limit"),
        ({"limits": "ssim>high"}, "plain number"),
        ({"limits": "trainable<100"}, "under 100 distinct values"),
        ({"space": {"base": "tiny", "width": [16, 2]}}, "width=2 is out of range"),
        ({"space": {"base": "tiny", "kinds": "S_2_12_12", "symmetry": [1, 8]}}, "cannot have symmetry=8"),
        (
            {"space": {"base": "tiny"} | {key: range(4, 132, 4) for key in ("layers", "growth", "out")}},
            "at most 20,000",
        ),
    ],
)
def test_invalid_objectives_and_spaces_are_rejected_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        sr_moo.search(out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_cost_constraints_compute_the_sizes_of_every_variant():
    constraints, problem = Budget(MIXED_SPACE, 3), SRProblem(FakeEvaluator(), MIXED_SPACE)
    genomes = BlockSampling().do(problem, 150, seed=0).get("X")
    assert len(MIXED_SPACE.variants) == 3 * 2 * 2 + 2 * 2 == len(set(genomes[:, -1]))
    for genome in genomes:
        network = MIXED_SPACE.decode(genome)
        cost = network.cost(3)
        assert constraints.sizes(*candidate_of(genome)).tolist() == [cost.params, cost.multi_adds, network.trainable(3)]
        assert MIXED_SPACE.decode(MIXED_SPACE.encode(str(network))) == network


def test_each_option_is_crossed_over_and_mutated_independently():
    problem = SRProblem(FakeEvaluator(), space := MIXED_SPACE.replace(symmetry=1))
    texts = "S_2_8_8 width=8 tail=lean frame=full", "S_2_8_8 width=32 tail=muxout frame=minimal"
    parents = Population.new(X=np.array(list(map(space.encode, texts))))
    crossed = BlockCrossover(prob=1).do(problem, parents, np.tile([0, 1], (60, 1)), seed=0).get("X")
    assert {space.variants[genome[-1]] for genome in crossed} == {
        variant for variant in space.variants if variant.width != 12
    }
    mutated = RandomMutation().do(problem, Population.new(X=np.tile(parents[0].X, (600, 1))), seed=0).get("X")
    networks = list(map(space.decode, mutated))
    assert np.mean([network.width == 12 for network in networks]) == pytest.approx(0.2, abs=0.04)
    assert {network.width for network in networks} == {8, 12}  # a numeric option mutates to an adjacent value
    assert np.mean([network.frame != "full" for network in networks]) == pytest.approx(0.2 / 2, abs=0.04)


def test_repair_changes_options_to_satisfy_a_limit_on_trainable_parameters():
    problem = SRProblem(evaluator := FakeEvaluator(), MIXED_SPACE, limits="trainable<2K")
    algorithm = NSGA2(8, BlockSampling(), crossover=BlockCrossover(), mutation=GuidedMutation())
    assert (minimize(problem, algorithm, ("n_gen", 3), seed=0).pop.get("G") == 0).all()
    assert len(evaluator.calls) > 16 and max(network.trainable(2) for network in evaluator.calls) < 2000


@pytest.mark.parametrize("width", [8, 24])
def test_screening_learns_the_best_width_and_the_table_shows_it(width, tmp_path):
    class WidthPreferringEvaluator(FakeEvaluator):
        def evaluate(self, request):
            evaluation = super().evaluate(request)
            return replace(evaluation, psnr=evaluation.psnr - abs(request.architecture.width - width) / 4)

    result = run_search(
        tmp_path,
        WidthPreferringEvaluator(),
        space={"base": "tiny", "width": [8, 16, 24, 32]},
        algorithm="ga",
        population=8,
        generations=4,
    )
    late_architectures = result.history.query("generation > 2")["architecture"]
    assert late_architectures.str.contains(f"width={width} ").mean() > 0.8
    assert "width" in format_front_table(result)
