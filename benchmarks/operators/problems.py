"""The benchmark's problems, from pymoo and from ioh's pseudo-Boolean suite, and the scoring of a search on one.

The defaults of `GuidedMutation` were tuned on the "tuning" half only. ioh is not a dependency: `pip install ioh` first.
"""

import time

import ioh
import moocore
import numpy as np
from pymoo.core.problem import Problem
from pymoo.problems.multi.zdt import ZDT5
from pymoo.problems.single.knapsack import create_random_knapsack_problem

PBO_IDS = {name: problem_id for problem_id, name in ioh.problem.PBO.problems.items()}
HALVES = {
    "tuning": ["Knapsack40", "BiobjectiveKnapsack", *(name for name, number in PBO_IDS.items() if number % 2 == 1)],
    "reported": ["Knapsack", "ZDT5", *(name for name, number in PBO_IDS.items() if number % 2 == 0)],
}
PBO_INSTANCE = 2  # instance 1 has its optimum at all ones; this one flips random bits and rescales the objective


class PseudoBooleanProblem(Problem):
    def __init__(self, name, variable_count):
        super().__init__(n_var=variable_count, xl=0, xu=1, vtype=bool)
        self.function = ioh.get_problem(PBO_IDS[name], PBO_INSTANCE, variable_count, ioh.ProblemClass.PBO)

    def _evaluate(self, X, out, *_, **__):
        out["F"] = -np.array(self.function(X.astype(int).tolist()))


def build_problem(name, variable_count):
    """Return the pymoo problem `name`, and the reference point of its hypervolume if it has two objectives.

    Knapsack40 always has 40 variables. ZDT5 has its standard 80, or 40 if `variable_count` is less than 80.
    """
    match name:
        case "Knapsack40":
            return create_random_knapsack_problem(40), None
        case "Knapsack":
            return create_random_knapsack_problem(variable_count), None
        case "BiobjectiveKnapsack":
            problem = create_random_knapsack_problem(variable_count, variant="multi")
            problem.n_obj = 2  # pymoo declares one objective, and returns two
            return problem, [0, variable_count / 4]
        case "ZDT5":
            return ZDT5(m=11 if variable_count >= 80 else 3), [1.1, 1.1]
    return PseudoBooleanProblem(name, variable_count), None


class RecordingProblem(Problem):
    """The problem `name`, which records its evaluations and the CPU time that they take."""

    def __init__(self, name, variable_count):
        self.problem, self.reference_point = build_problem(name, variable_count)
        dimensions = {key: getattr(self.problem, key) for key in ("n_var", "n_obj", "n_ieq_constr", "vtype")}
        super().__init__(xl=0, xu=1, **dimensions)
        self.objectives, self.violations = [], []
        self.evaluation_seconds = 0.0

    def _evaluate(self, X, out, *_, **__):
        start_time = time.process_time()
        out["F"], constraints = self.problem.evaluate(X, return_values_of=["F", "G"])
        if self.n_ieq_constr:
            out["G"] = constraints
        self.objectives.extend(out["F"])
        self.violations.extend(constraints.clip(0).sum(1))
        self.evaluation_seconds += time.process_time() - start_time

    def list_improvements(self):
        """List `[evaluation_count, score]` for each evaluation that raised the search's score.

        The score is the best negated objective or the hypervolume. Until a solution is feasible, it is the negated
        constraint violation, which is lower because feasible solutions of the knapsacks score 0 or more.
        """
        improvements = []
        front = np.empty((0, self.n_obj))
        for count, (objectives, violation) in enumerate(zip(self.objectives, self.violations, strict=True), start=1):
            if violation > 0:
                score = -violation
            elif self.n_obj == 1:
                score = -objectives[0]
            else:
                front = moocore.filter_dominated(np.vstack([front, objectives]))
                score = moocore.hypervolume(front, self.reference_point)
            score = round(float(score), 6)
            if not improvements or score > improvements[-1][1]:
                improvements.append([count, score])
        return improvements
