"""A fourth objective in addition to PSNR, parameters and Multi-Adds: the layer count, a proxy for latency."""

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.optimize import minimize

from sr_moo.operators import BlockCrossover, BlockSampling, GuidedMutation, NetworkDuplicateElimination
from sr_moo.problems import TableProblem


class LayerCountProblem(TableProblem):  # SRProblem is extended in the same way
    def __init__(self):
        super().__init__()
        self.n_obj += 1

    def _evaluate(self, X, out, *args, **kwargs):
        super()._evaluate(X, out, *args, **kwargs)
        layer_counts = [sum(block.layers * block.recursion for block in self.decode(genome).blocks) for genome in X]
        out["F"] = np.column_stack([out["F"], layer_counts])


problem = LayerCountProblem()
algorithm = NSGA2(
    pop_size=12,
    sampling=BlockSampling(),
    crossover=BlockCrossover(),
    mutation=GuidedMutation(),
    eliminate_duplicates=NetworkDuplicateElimination(),
)
result = minimize(problem, algorithm, ("n_gen", 6), seed=1)

for genome, (negative_psnr, params, _, layer_count) in zip(result.X, result.F, strict=True):
    print(f"{-negative_psnr:.2f} dB, {params:.0f} parameters, {layer_count:.0f} layers: {problem.decode(genome).chain}")
