"""The optimizers that the benchmark compares. Each evaluates a `RecordingProblem` `evaluation_count` times.

The peers are not dependencies: `pip install optuna smac` first. They keep their default settings, and receive every
result before their next proposal.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.operators.crossover.pntx import TwoPointCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation
from pymoo.operators.sampling.rnd import BinaryRandomSampling
from pymoo.optimize import minimize

from sr_moo.operators import GuidedMutation


def run_pymoo(mutation_class, problem, seed, evaluation_count, population_size):
    algorithm = (GA if problem.n_obj == 1 else NSGA2)(
        pop_size=population_size,
        sampling=BinaryRandomSampling(),
        crossover=TwoPointCrossover(),
        mutation=mutation_class(),
        eliminate_duplicates=True,
    )
    minimize(problem, algorithm, ("n_eval", evaluation_count), seed=seed)


def run_optuna(sampler_name, problem, seed, evaluation_count, _population_size):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = getattr(optuna.samplers, sampler_name)(seed=seed)
    study = optuna.create_study(directions=["minimize"] * problem.n_obj, sampler=sampler)
    for _ in range(evaluation_count):
        trial = study.ask()
        solution = [trial.suggest_categorical(f"x{index}", [False, True]) for index in range(problem.n_var)]
        objectives, constraints = problem.evaluate(np.array(solution), return_values_of=["F", "G"])
        for index, value in enumerate(constraints):
            trial.set_constraint(f"g{index}", value)
        study.tell(trial, objectives.tolist())


def run_smac(problem, seed, evaluation_count, _population_size):
    """Run SMAC's random-forest facade. It takes no constraints, so an infeasible solution costs its violation."""
    from ConfigSpace import ConfigurationSpace
    from smac import HyperparameterOptimizationFacade, Scenario
    from smac.multi_objective.parego import ParEGO

    names = [f"x{index}" for index in range(problem.n_var)]

    def compute_cost(config, seed):
        solution = np.array([config[name] == "1" for name in names])
        objectives, constraints = problem.evaluate(solution, return_values_of=["F", "G"])
        violation = constraints.clip(0).sum()
        return [violation] * problem.n_obj if violation > 0 else objectives.tolist()

    with tempfile.TemporaryDirectory() as output_directory:
        scenario = Scenario(
            ConfigurationSpace({name: ["0", "1"] for name in names}, seed=seed),
            output_directory=Path(output_directory),
            deterministic=True,
            objectives=[f"f{index}" for index in range(problem.n_obj)],
            n_trials=evaluation_count,
            seed=seed,
        )
        options = {"multi_objective_algorithm": ParEGO(scenario)} if problem.n_obj > 1 else {}
        HyperparameterOptimizationFacade(scenario, compute_cost, logging_level=False, **options).optimize()


METHODS = {
    "guided": partial(run_pymoo, GuidedMutation),
    "bitflip": partial(run_pymoo, BitflipMutation),
    "tpe": partial(run_optuna, "TPESampler"),
    "gp": partial(run_optuna, "GPSampler"),
    "smac": run_smac,
}
