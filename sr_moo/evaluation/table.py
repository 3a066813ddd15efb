"""A tabular NAS benchmark: an evaluator that reads a lookup table of real trainings."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sr_moo.evaluation.objectives import LATENCY, PSNR
from sr_moo.evaluation.records import Evaluation, Request
from sr_moo.space import Architecture, SearchSpace
from sr_moo.space.genome import Candidate
from sr_moo.utils.errors import InputError, format_suggestion

TABLE_DIRECTORY = Path(__file__).parent / "tables"
TABLES = ("inherited", "dense", "light")


class _LookupTable(NamedTuple):
    metadata: dict[str, Any]
    rows: dict[Architecture, dict[str, Any]]


@cache
def _load_table(name: str) -> _LookupTable:
    metadata = json.loads((TABLE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))
    space = SearchSpace(**metadata["space"])
    columns = metadata.pop("columns")
    rows = [dict(zip(columns, values, strict=True)) for values in metadata.pop("rows")]
    return _LookupTable(metadata, {space.build_architecture(row["chain"], row["variant"]): row for row in rows})


class TableEvaluator:
    """A lookup table of every network in `space`, as `TorchEvaluator` scored it with one seed.

    The `table` "dense" holds the paper's blocks, and "light" holds gated and single blocks at three widths, all
    trained from scratch. In "inherited", networks start from pretrained weights, and have latencies but no credits.
    `about` gives the method and the seed noise. `steps` is one of `about["steps"]`, by default the longest.
    """

    scale = 2
    seed = 0

    def __init__(self, steps: int | None = None, *, table: str = "dense") -> None:
        if table not in TABLES:
            raise InputError(f"There is no table '{table}'. {format_suggestion(str(table), TABLES)}")
        self.table = table
        self.about = dict(_load_table(table).metadata)
        self.steps = self.about["steps"][-1] if steps is None else steps
        self._validate_training(self.steps, self.seed)
        self.space = SearchSpace(**self.about["space"])
        self.bicubic_psnr = self.about["bicubic_psnr"]
        first_row = next(iter(_load_table(table).rows.values()))
        self.has_credits = bool(first_row["credits"])
        self.offers = (PSNR.column, LATENCY.column) if LATENCY.column in first_row else (PSNR.column,)

    @property
    def candidates(self) -> list[Candidate]:
        return [Candidate(tuple(row["chain"]), row["variant"]) for row in _load_table(self.table).rows.values()]

    def _validate_training(self, steps: int, seed: int) -> None:
        if steps not in self.about["steps"] or seed != self.seed:
            raise InputError(
                f"The table has no training of {steps} steps with seed {seed}. "
                f"It has {self.about['steps']} steps, with seed {self.seed}."
            )

    def evaluate(self, request: Request) -> Evaluation:
        row = _load_table(self.table).rows.get(request.architecture)
        if row is None:
            raise InputError(f"The table does not contain '{request.architecture}'. Search the evaluator's `space`.")
        self._validate_training(request.steps, request.seed)
        psnr = row["psnr"][self.about["steps"].index(request.steps)]
        credits = tuple(row["credits"]) if request.steps == self.about["steps"][-1] else ()
        metrics = {LATENCY.column: row[LATENCY.column]} if LATENCY.column in row else {}
        return Evaluation(psnr, credits, row["params"], row["multi_adds"], metrics=metrics)
