"""Guided against random mutation on the problem of operators/integer_variables.py, with one instance for each seed.

Every method has the same GA, initial population and number of evaluations. It takes about a minute on one core.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from pymoo.operators.mutation.pm import PM
from pymoo.operators.repair.rounding import RoundingRepair
from scipy.stats import wilcoxon

from benchmarks import common
from sr_moo.operators import GuidedMutation, RandomMutation

MUTATIONS = {
    "random": RandomMutation(),
    "pymoo's PM": PM(prob=1.0, prob_var=0.2, eta=3, vtype=float, repair=RoundingRepair()),
    "credits alone": GuidedMutation(screen=1),
    "guided": GuidedMutation(),
}


def remove_credits(problem_class):
    class ProblemWithoutCredits(problem_class):
        def _evaluate(self, x, out, *args, **kwargs):
            super()._evaluate(x, out, *args, **kwargs)
            del out["credits"]

    return ProblemWithoutCredits


def format_scores(scores, control_scores):
    text = f"{scores.mean():.2f} dB"
    differences = scores - control_scores
    if differences.any():
        text += f", {differences.mean():+.2f} (sd {differences.std(ddof=1):.2f})"
        text += f", higher in {(differences > 0).sum()} of {len(scores)}, p = {wilcoxon(differences).pvalue:.2g}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(100, 100 + parser.parse_args().seeds)
    example = runpy.run_path(Path(__file__).parents[2] / "operators/integer_variables.py")
    run_search, problem_class = example["run_search"], example["ChannelAssignmentProblem"]
    best_scores = {
        name: np.array([-run_search(problem_class(seed), mutation, seed).F[0] for seed in seeds])
        for name, mutation in MUTATIONS.items()
    }
    uncredited_class = remove_credits(problem_class)
    best_scores["guided, no reported credits"] = np.array(
        [-run_search(uncredited_class(seed), GuidedMutation(), seed).F[0] for seed in seeds]
    )
    results = {"seeds": [seeds[0], seeds[-1]]}
    for name, scores in best_scores.items():
        print(f"{name}: {format_scores(scores, best_scores['random'])}")
        results[name] = scores.round(3).tolist()
    print("Reported credits:", format_scores(best_scores["guided"], best_scores["guided, no reported credits"]))
    common.save_results("integer_variables", results)


if __name__ == "__main__":
    main()
