"""The ask-and-tell loop of a pymoo algorithm."""

from collections.abc import Callable, Iterator
from itertools import count

from pymoo.core.algorithm import Algorithm
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination


def iterate_generations(
    algorithm: Algorithm,
    problem: Problem,
    seed: int,
    filter_offspring: Callable[[int, Population | None], Population | None],
) -> Iterator[tuple[int, Population]]:
    """Run `algorithm` on `problem`, and yield the number and the evaluated offspring of each generation.

    `filter_offspring(generation, proposed)` returns the offspring to evaluate, or None to stop. `proposed` is None if
    the algorithm has no new offspring.
    """
    algorithm.setup(problem, termination=NoTermination(), seed=seed)
    for generation in count(1):
        offspring = filter_offspring(generation, algorithm.ask())
        if offspring is None:
            return
        algorithm.evaluator.eval(problem, offspring)
        algorithm.tell(offspring)
        yield generation, offspring
