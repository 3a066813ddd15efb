"""Tables, saved runs, checkpoints and plots from the result of pymoo's `minimize`."""

import pickle
import shutil

import numpy as np
import pytest
from helpers import FakeEvaluator, make_photo, save_with_pillow
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.evaluator import Evaluator
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.optimize import minimize
from pymoo.problems import get_problem

import sr_moo
from sr_moo import InputError
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedGA, RandomMutation
from sr_moo.problems import ConstrainedSRProblem, SRProblem, TableProblem
from sr_moo.reports import plot_credits, plot_elite_psnr, plot_front, plot_hypervolume


def create_nsga2(size=6):
    return NSGA2(size, sampling=BlockSampling(), crossover=BlockCrossover(), mutation=RandomMutation())


def run_study(problem, seed=1, size=6, generations=3):
    return minimize(problem, create_nsga2(size), ("n_gen", generations), seed=seed)


def has_matching_model_files(run):
    return [run.model_path(network_id).read_text() for network_id in run.front["id"]] == run.front[
        "architecture"
    ].tolist()


def test_network_table_lists_only_the_networks_of_its_study():
    evaluator = FakeEvaluator()
    problem = SRProblem(evaluator, "tiny", max_params="60K")
    result = run_study(problem)
    trained = list(map(str, evaluator.calls))
    run_study(problem, seed=2)
    table = sr_moo.network_table(result)
    assert sorted(table["architecture"]) == sorted(trained)
    assert table["generation"].tolist() == [1] * 6 + [2] * 6 + [3] * 6
    points = table[["psnr", "params", "multi_adds"]].to_numpy() * [-1, 1, 1]
    assert {*map(tuple, result.F)} <= {*map(tuple, points)}
    is_non_dominated = [not ((points <= point).all(1) & (points < point).any(1)).any() for point in points]
    assert table["on_front"].tolist() == is_non_dominated


def evaluate_initial_population(problem, size=6):
    return Evaluator().eval(problem, BlockSampling().do(problem, size, seed=3))


def create_warm_started_nsga2(population, mutation=RandomMutation):
    return NSGA2(6, sampling=population, crossover=BlockCrossover(), mutation=mutation())


@pytest.mark.parametrize("generation_count", [1, 3])
@pytest.mark.parametrize("mutation", [RandomMutation, Mutation])
def test_warm_start_is_generation_1_of_the_saved_run(generation_count, mutation, tmp_path):
    evaluator = FakeEvaluator()
    problem = SRProblem(evaluator, "tiny")
    population = evaluate_initial_population(problem)
    initial = [str(problem.decode(genome)) for genome in population.get("X")]
    result = minimize(problem, create_warm_started_nsga2(population, mutation), ("n_gen", generation_count), seed=1)
    run = sr_moo.save_run(result, tmp_path)
    assert run.history.query("generation == 1")["architecture"].tolist() == initial
    assert sorted(run.history["architecture"]) == sorted(map(str, evaluator.calls))
    assert run.settings["population"] == 6 and run.front["psnr"].max() == -result.F[:, 0].min()
    assert has_matching_model_files(run)


def test_partly_evaluated_warm_start_is_listed_without_minimize():
    evaluator = FakeEvaluator()
    problem = SRProblem(evaluator, "tiny")
    population = Population.merge(evaluate_initial_population(problem, 4), BlockSampling().do(problem, 2, seed=4))
    initial = [str(problem.decode(genome)) for genome in population.get("X")]
    result = create_warm_started_nsga2(population).setup(problem, termination=("n_gen", 6), seed=1).run()
    assert set(initial[:4]) - {str(problem.decode(genome)) for genome in result.pop.get("X")}
    table = sr_moo.network_table(result)
    assert table.query("generation == 1")["architecture"].tolist() == initial
    assert sorted(table["architecture"]) == sorted(map(str, evaluator.calls))


def test_warm_start_from_another_problem_is_reevaluated():
    population = evaluate_initial_population(SRProblem(FakeEvaluator(), "tiny"))
    result = minimize(SRProblem(FakeEvaluator(), "tiny"), create_warm_started_nsga2(population), ("n_gen", 2), seed=1)
    table = sr_moo.network_table(result)
    assert table.query("generation == 1")["psnr"].tolist() == (-population.get("F")[:, 0]).tolist()


def test_only_pareto_front_weights_are_retained_and_saving_trains_nothing(tmp_path):
    evaluator = FakeEvaluator()
    result = run_study(SRProblem(evaluator, "tiny"))
    retained = {
        evaluation.model.decode() for evaluation in result.problem.runner.evaluations.values() if evaluation.model
    }
    run = sr_moo.save_run(result, tmp_path)
    assert retained == set(run.front["architecture"]) and len(retained) < len(evaluator.calls) == 18
    assert has_matching_model_files(sr_moo.load_run(tmp_path)) and run.finished and (tmp_path / "pareto.png").exists()
    with pytest.raises(InputError, match="already contains a run"):
        sr_moo.save_run(result, tmp_path)
    with pytest.raises(InputError, match="other settings"):
        sr_moo.search(out=tmp_path, evaluator=FakeEvaluator(), verbose=False)


def test_weights_missing_from_the_cache_are_retrained(tmp_path):
    def run_guided_ga(evaluator):
        return minimize(ConstrainedSRProblem(evaluator, "tiny"), GuidedGA(4), ("n_gen", 1), seed=1)

    run_guided_ga(FakeEvaluator(tmp_path))
    evaluator = FakeEvaluator(tmp_path)
    run = sr_moo.save_run(run_guided_ga(evaluator), tmp_path / "run")
    assert has_matching_model_files(run) and len(evaluator.calls) == len(run.front)


def test_result_of_a_non_sr_problem_is_rejected():
    with pytest.raises(InputError, match="minimize returned for an SRProblem"):
        plot_front(minimize(get_problem("zdt1"), NSGA2(4), ("n_gen", 1)))


def test_pickled_algorithm_resumes_to_the_same_table():
    algorithm = create_nsga2().setup(SRProblem(FakeEvaluator(), "tiny"), termination=("n_gen", 3), seed=1)
    algorithm.next()
    resumed, uninterrupted = pickle.loads(pickle.dumps(algorithm)).run(), run_study(SRProblem(FakeEvaluator(), "tiny"))
    actual, expected = (sr_moo.network_table(result).drop(columns="seconds") for result in (resumed, uninterrupted))
    assert actual.equals(expected)


def test_unpickling_reloads_images_and_detects_a_change(quick_settings, tmp_path):
    def run_first_generation():
        evaluator = sr_moo.TorchEvaluator(**quick_settings | {"train": tmp_path, "steps": 3})
        problem = SRProblem(evaluator, "plain", max_params="5K", workers=0)
        algorithm = create_nsga2(2).setup(problem, termination=("n_gen", 2), seed=1)
        algorithm.next()
        return algorithm

    shutil.copytree(quick_settings["train"], tmp_path, dirs_exist_ok=True)
    algorithm = run_first_generation()
    pickled = pickle.dumps(algorithm)
    algorithm.problem.evaluator.images.pixels.path.unlink()  # as when its process has ended
    resumed, uninterrupted = (
        sr_moo.network_table(checkpoint.run()) for checkpoint in (pickle.loads(pickled), run_first_generation())
    )
    assert len(uninterrupted) == 4 and resumed["psnr"].tolist() == uninterrupted["psnr"].tolist()
    save_with_pillow(make_photo(9), tmp_path / "0.png")
    with pytest.raises(InputError, match="images have changed"):
        pickle.loads(pickled)


@pytest.fixture(scope="module")
def labeled_results():
    return {"_small $x^$": run_study(TableProblem(), size=4, generations=2), "large": run_study(TableProblem(), 2)}


@pytest.mark.parametrize("plot", [plot_front, plot_hypervolume, plot_elite_psnr])
def test_legend_labels_are_escaped(labeled_results, plot):
    ax = plot(labeled_results)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == [r"_small \$x^\$", "large"]


def test_each_labeled_result_plots_its_own_front(labeled_results):
    (plotted,) = (
        collection for collection in plot_front(labeled_results).collections if collection.get_label() == "large"
    )
    front = sr_moo.network_table(labeled_results["large"]).query("on_front")[["multi_adds", "psnr"]]
    assert sorted(plotted.get_offsets().tolist()) == sorted(front.to_numpy().tolist())
    assert plot_credits(labeled_results["large"]).has_data()


def test_compared_hypervolumes_share_normalization_and_count_evaluations():
    short, long = (run_study(TableProblem(), generations=count) for count in (1, 4))
    first, second = plot_hypervolume({"short": short, "long": long}).lines
    assert second.get_xdata().tolist() == [6, 12, 18, 24]
    np.testing.assert_allclose(first.get_ydata(), second.get_ydata()[:1])
    assert first.get_ydata() != pytest.approx(plot_hypervolume(short).lines[0].get_ydata())
