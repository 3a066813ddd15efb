"""The tabular NAS benchmark as a pymoo test problem."""

from collections.abc import Sequence
from typing import Any

import moocore
import numpy as np

from sr_moo.evaluation.table import TableEvaluator
from sr_moo.problems.super_resolution import SRProblem
from sr_moo.space.genome import encode_genome


class TableProblem(SRProblem):
    """A tabular benchmark, which looks up its scores and provides the exact `pareto_front()` and `pareto_set()`.

    `table` is as for `TableEvaluator`. With `psnr_only` it has one objective. The table "inherited" also takes
    "latency" among the `objectives`, and `max_latency`.
    """

    def __init__(
        self,
        *,
        table: str = "dense",
        psnr_only: bool = False,
        max_params: float | str | None = None,
        max_multi_adds: float | str | None = None,
        objectives: str | Sequence[str] | None = None,
        max_latency: float | str | None = None,
    ) -> None:
        self.psnr_only = psnr_only
        self._table = TableEvaluator(table=table)
        super().__init__(
            self._table,
            self._table.space,
            objectives=objectives,
            max_params=max_params,
            max_multi_adds=max_multi_adds,
            max_latency=max_latency,
        )

    def _calc_pareto_set(self, *_: Any, **__: Any) -> np.ndarray:
        genomes = np.array([encode_genome(chain, self.space, variant) for chain, variant in self._table.candidates])
        objectives, violations = self.evaluate(genomes)
        is_feasible = violations[:, 0] <= 0
        return genomes[is_feasible][moocore.is_nondominated(objectives[is_feasible], keep_weakly=True)]

    def _calc_pareto_front(self, *_: Any, **__: Any) -> np.ndarray:
        return self.evaluate(self._calc_pareto_set())[0]
