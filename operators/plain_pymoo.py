"""sr-moo's operators in pymoo's SMS-EMOA, with limits and a cache. Sized to run in seconds."""

import tempfile

from pymoo.algorithms.moo.sms import SMSEMOA
from pymoo.optimize import minimize

from sr_moo import TorchEvaluator
from sr_moo.operators import BlockCrossover, BlockSampling, GuidedMutation, NetworkDuplicateElimination
from sr_moo.problems import SRProblem

algorithm = SMSEMOA(
    pop_size=4,
    sampling=BlockSampling(),
    crossover=BlockCrossover(),
    mutation=GuidedMutation(),
    eliminate_duplicates=NetworkDuplicateElimination(),
)
# With a persistent cache directory, a rerun after an interruption skips the finished trainings.
with tempfile.TemporaryDirectory() as cache_directory:
    evaluator = TorchEvaluator(steps=10, val_crops=4, cache=cache_directory)
    with SRProblem(evaluator, "light", max_params="5K") as problem:
        result = minimize(problem, algorithm, ("n_gen", 2), seed=1)

for genome, (negative_psnr, params, _) in zip(result.X, result.F, strict=True):
    print(f"{-negative_psnr:.2f} dB, {params:.0f} parameters: {problem.decode(genome)}")
