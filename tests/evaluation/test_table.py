import subprocess
import sys

import numpy as np
import pytest
from pymoo.indicators.igd import IGD
from pymoo.optimize import minimize

from sr_moo import Architecture, InputError, TableEvaluator, TorchEvaluator
from sr_moo.evaluation import Request
from sr_moo.operators import GuidedGA, GuidedMutation
from sr_moo.operators.archive import update_archive
from sr_moo.problems import TableProblem


def look_up_evaluation(table, candidate):
    return table.evaluate(Request(table.space.build_architecture(*candidate), table.steps, table.seed))


@pytest.mark.parametrize(
    ("name", "count", "types"), [("dense", 5**2 + 5**3 + 5**4, "SGC"), ("light", 3 * (6 + 6**2 + 6**3), "XL")]
)
def test_table_contains_every_network_with_its_costs(name, count, types):
    table = TableEvaluator(table=name)
    assert len(set(table.candidates)) == count
    assert {config.type for config in table.space.kinds} == set(types)
    for candidate in table.candidates:
        result = look_up_evaluation(table, candidate)
        cost = table.space.build_architecture(*candidate).cost(2)
        assert (result.params, result.multi_adds, len(result.credits)) == (
            cost.params,
            cost.multi_adds,
            len(candidate.chain),
        )
        assert result.psnr > table.bicubic_psnr


def test_inherited_table_contains_every_network_of_both_families_with_a_latency():
    table = TableEvaluator(table="inherited")
    assert len(set(table.candidates)) == sum(6**depth + 5**depth for depth in (2, 3, 4))
    for candidate in table.candidates[::7]:
        result, cost = look_up_evaluation(table, candidate), table.space.build_architecture(*candidate).cost(2)
        assert (result.params, result.multi_adds, result.credits) == (cost.params, cost.multi_adds, ())
        assert result.psnr > table.bicubic_psnr and result.metrics["latency"] > 0


def test_default_table_has_shorter_trainings():
    table, short_table = TableEvaluator(), TableEvaluator(15)
    for candidate in table.candidates:
        assert (
            table.bicubic_psnr
            < look_up_evaluation(short_table, candidate).psnr
            < look_up_evaluation(table, candidate).psnr
        )


@pytest.mark.parametrize(
    ("name", "candidate"), [("dense", ((2, 0), 0)), ("light", ((0, 4), 1)), ("inherited", ((8, 7), 1))]
)
def test_torch_evaluator_reproduces_table_score(research_data, name, candidate):
    table, init = (
        TableEvaluator(50 if name == "dense" else None, table=name),
        "swift" if name == "inherited" else "none",
    )
    torch_evaluator = TorchEvaluator(
        research_data / "train", research_data / "val", steps=table.steps, val_crops=20, device="cpu", init=init
    )
    assert torch_evaluator.bicubic_psnr == pytest.approx(table.bicubic_psnr, abs=1e-4)
    noise = table.about["seed_noise"][table.about["steps"].index(table.steps)]
    # Rounding differs between processors, which has the effect of another seed.
    expected = pytest.approx(look_up_evaluation(table, candidate).psnr, abs=3 * noise)
    assert torch_evaluator(table.space.build_architecture(*candidate)).psnr == expected


@pytest.mark.parametrize(
    "options", [{}, {"max_multi_adds": "15G"}, {"psnr_only": True, "max_params": "70K"}, {"table": "light"}]
)
def test_pareto_front_is_non_dominated_set_of_table(options):
    problem, table = TableProblem(**options), TableEvaluator(table=options.get("table", "dense"))
    feasible = [candidate for candidate in table.candidates if problem.budget.is_feasible(*candidate)]
    results = [look_up_evaluation(table, candidate) for candidate in feasible]
    points = np.array([(-result.psnr, result.params, result.multi_adds)[: problem.n_obj] for result in results])
    non_dominated = [point for point in points if not ((points <= point).all(1) & (points < point).any(1)).any()]
    assert sorted(map(tuple, problem.pareto_front())) == sorted(map(tuple, non_dominated))
    assert IGD(problem.pareto_front())(problem.evaluate(problem.pareto_set())[0]) == 0


def test_missing_table_entries_are_rejected():
    with pytest.raises(InputError, match=r"no table 'lihgt'.*light"):
        TableEvaluator(table="lihgt")
    with pytest.raises(InputError, match="no training of 7 steps"):
        TableEvaluator(7)
    with pytest.raises(InputError, match="does not contain 'S_8_64_64"):
        TableEvaluator().evaluate(Request(Architecture.parse("S_8_64_64"), 200, 0))


def test_comparison_on_table_does_not_import_torch(tmp_path):
    program = "import sys, sr_moo; sr_moo.compare(out='.', seeds=1, evaluations=16); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(("table", "has_credits"), [("inherited", False), ("dense", True)])
def test_guided_mutation_prefers_blocks_only_where_the_table_reports_credits(table, has_credits):
    problem, mutation = TableProblem(table=table, psnr_only=True), GuidedMutation()
    algorithm = minimize(problem, GuidedGA(8, mutation=mutation), ("n_gen", 2), seed=0).algorithm
    assert mutation.estimate(problem, update_archive(algorithm)).any() == has_credits
