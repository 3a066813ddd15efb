"""The result of a search, read from its run directory."""

from __future__ import annotations  # so that `inspect.signature` needs none of the names for type checking

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import safetensors.numpy

from sr_moo.evaluation.objective_spec import Limit, ObjectiveSpec, parse_limits
from sr_moo.evaluation.objectives import PSNR, SSIM, Objective
from sr_moo.runs.baseline_comparison import BaselineComparison
from sr_moo.runs.genes import add_gene_columns, get_gene_columns
from sr_moo.runs.images import verify_images
from sr_moo.runs.importances import compute_importances
from sr_moo.runs.long_training_migration import is_untracked_long_training
from sr_moo.runs.metadata import Finalists, RunMetadata
from sr_moo.runs.run_store import TRAILING_COLUMNS, RunStore
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import RUN_DATABASE, PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger(__name__)

BASELINES_FILENAME = "baselines.csv"
BEST_MODEL_FILENAME = "best.safetensors"


@dataclass(frozen=True, repr=False, eq=False)
class SearchResult:
    """A run: `history` has one row for each distinct network, and `front` the Pareto front, best score first.

    If the search ended by training its best networks for longer, they are in `finalists`, and `front` is computed from
    their latest scores. After `cause`, each table has a column for each gene, and for totals such as `depth`.
    `failures` are the failed trainings of all stages. `settings` determine what a score means.
    `facts` is the rest of the run's metadata, by stored key. `folder` is the run directory.
    """

    folder: Path
    history: pd.DataFrame
    finalists: pd.DataFrame | None
    failures: pd.DataFrame
    settings: dict[str, Any]
    facts: dict[str, Any]

    @cached_property
    def metadata(self) -> RunMetadata:
        """`settings` and `facts` as a typed model."""
        return RunMetadata.model_validate(self.facts | {"settings": self.settings})

    @cached_property
    def goals(self) -> ObjectiveSpec:
        """The search's `objectives` and `limits`."""
        return ObjectiveSpec.from_settings(self.settings)

    @cached_property
    def metrics(self) -> dict[str, Objective]:
        """The metrics that the tables have for each network, by column."""
        known_metrics = self.goals.built_in_metrics | self.goals.metrics
        columns = self.history.columns.drop(["id", "architecture", *TRAILING_COLUMNS, *get_gene_columns(self.history)])
        return {column: known_metrics.get(column) or Objective(column) for column in columns}

    @cached_property
    def front(self) -> pd.DataFrame:
        return self.search_front if self.finalists is None else self.goals.compute_pareto_front(self.finalists)

    @cached_property
    def search_front(self) -> pd.DataFrame:
        """The Pareto front of the evolution's short trainings."""
        return self.goals.compute_pareto_front(self.history)

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """The baselines, which are pretrained or else hand-designed, with scores as in the `front`."""
        rows = self.history if self.finalists is None else self.finalists
        return self.goals.sort_feasible(self.filter_baselines(rows))

    def filter_baselines(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["architecture"].isin(self.metadata.baselines or [])]

    @property
    def versus(self) -> BaselineComparison | None:
        """The comparison of a searched network with the best baseline, once the search has finished."""
        return self.metadata.long_comparison or self.metadata.baseline_comparison

    @property
    def within_limits(self) -> bool:
        """Whether networks are compared by score within limits on cost, instead of at matched cost."""
        return self.metadata.within_limits

    @property
    def continues_training(self) -> bool:
        """Whether finalists continue from their weights. Otherwise they restart with a new seed."""
        return self.metadata.continues_training

    @property
    def parents(self) -> dict[int, str]:
        """The model that each network inherited its weights from, by id. One that started from scratch has no entry."""
        return self.metadata.parents

    @property
    def derived_from(self) -> list[str]:
        """The parents of the `front` and of `best`, any teacher, and the pretrained models behind those.

        Their terms of use carry over.
        """
        network_ids = [*self.front["id"], *self._get_best_rows()["id"]]
        models = [*map(self.parents.get, network_ids), *self.metadata.source_models]
        return list(dict.fromkeys(filter(None, models)))

    @property
    def best(self) -> dict[str, Any] | None:
        """With a budget: the `id` and `steps` of best.safetensors, with `psnr` and `bicubic_psnr` on whole images.

        `stage` is the training that its weights are from: "long", "final" or "search". `long_training` has the
        `steps` and scores of the long one, and the cause if it `diverged`. The objective SSIM adds its scores.
        `out_of_range` lists the stages whose outputs leave the pixel range, which rank below all others.
        """
        return None if self.metadata.best is None else self.metadata.best.to_stored()

    @property
    def final_steps(self) -> int | None:
        """The training steps after the evolution of the finalists that reached the last round, if there are any."""
        if self.finalists is None or self.metadata.finalists is None:
            return None
        return sum(halving_round.steps for halving_round in self.metadata.finalists.rounds)

    @property
    def trained(self) -> pd.DataFrame:
        """The history without its failures."""
        return self.history[self.history["failure"].isna()]

    @property
    def objective(self) -> Objective:
        """The first objective, which is the score that ranks the networks."""
        return self.goals.score

    @property
    def bicubic_score(self) -> float | None:
        """Bicubic interpolation's value of `objective` on the validation crops, if the evaluator provided one."""
        scores = {PSNR.column: self.metadata.bicubic_psnr, SSIM.column: self.metadata.bicubic_ssim}
        return scores.get(self.objective.column)

    @property
    def bicubic_psnr(self) -> float | None:
        """Bicubic interpolation's PSNR on the validation crops, if the evaluator provided one."""
        return self.metadata.bicubic_psnr

    @property
    def finished(self) -> bool:
        """False while the search runs, and after a time limit or a kill."""
        if not self.metadata.finished:
            return False
        return self.metadata.best is not None or not self.settings.get("budget") or self.front.empty

    def plot(self, ax: Axes | None = None, x: str = "multi_adds") -> Axes:
        """Plot the score against `x`, which is any of the `metrics`, on `ax` or on new axes."""
        from sr_moo.runs.front_plot import plot_run_front  # matplotlib is slow to import

        return plot_run_front(self, ax, x)

    def compute_importances(self) -> pd.DataFrame:
        """Return the fraction of each objective's variance that each gene explains, as a table of genes by objectives.

        It needs 10 trained networks. A column sums to the cross-validated R² of a model of that objective.
        """
        return compute_importances(self)

    def pick(
        self,
        id: int | None = None,
        *,
        knee: bool = False,
        limits: str | Sequence[str] | None = None,
        max_params: float | str | None = None,
        max_multi_adds: float | str | None = None,
        max_latency: float | str | None = None,
    ) -> pd.Series:
        """Return the row of network `id`, or else of the best score or the front's `knee` point within the limits.

        After a long training, the best score is that of the network in `best`, which need not be on the front.
        """
        bounds = parse_limits(limits, max_params=max_params, max_multi_adds=max_multi_adds, max_latency=max_latency)
        if not self.finished:
            log.warning(
                "The search in %s is unfinished, so its front may improve. Its command resumes it.", self.folder
            )
        if id is not None:
            if knee or bounds:
                raise InputError(
                    f"id={id} already selects one network. Omit either the id, or the knee and the limits."
                )
            return self._get_row(id)
        front, best_rows = self._compute_front_within(bounds), self._get_best_rows()
        is_best_allowed = all(limit.is_satisfied(best_rows[limit.metric.column]).all() for limit in bounds)
        if not knee and not best_rows.empty and is_best_allowed:
            return best_rows.iloc[0]
        if not knee or len(front) == 1 or len(self.goals.objectives) == 1:
            return front.iloc[0]
        return front.iloc[_find_knee_point(self.goals.get_objective_matrix(front))]

    def _get_best_rows(self) -> pd.DataFrame:
        """Return the row of the network in `best` if it won against another in their long trainings, or no rows."""
        best, schedule = self.metadata.best, self.metadata.schedule
        if best is None or self.finalists is None or schedule is None or schedule.second_training_steps is None:
            return self.front[:0]
        return self.finalists[self.finalists["id"] == best.id]

    def _get_row(self, network_id: int) -> pd.Series:
        for rows in (self.finalists, self.history):
            if rows is not None and (rows["id"] == network_id).any():
                return rows[rows["id"] == network_id].iloc[0]
        raise InputError(f"{self.folder} has no network {network_id}. Its history.csv lists the ids.")

    def _compute_front_within(self, limits: Sequence[Limit]) -> pd.DataFrame:
        """Return the Pareto front of the finalists that satisfy `limits`, or of the history if none does."""
        rows = self.goals.sort_feasible(self.history)
        if rows.empty:
            raise InputError(f"{self.folder} has no trained network within its limits yet. Run its search again.")
        finalists = self.history[:0] if self.finalists is None else self.goals.sort_feasible(self.finalists)
        for limit in limits:
            column = limit.metric.column
            if column not in self.metrics:
                raise InputError(f"{self.folder} did not measure {column}. It has: {', '.join(self.metrics)}.")
            values = rows[column]
            rows = rows[limit.is_satisfied(values)]
            finalists = finalists[limit.is_satisfied(finalists[column])]
            if rows.empty and finalists.empty:
                nearest = f"minimum is {values.min():,}" if limit.is_upper_bound else f"maximum is {values.max():,}"
                raise InputError(
                    f"No network of {self.folder} within the limits has {limit}: the {nearest}. Relax that limit."
                )
        return self.goals.compute_pareto_front(rows if finalists.empty else finalists)

    def retraining_settings(self, **overrides: Any) -> dict[str, Any]:
        """Return keywords for `train`: the run's images, its scale and any SSIM loss, updated with `overrides`.

        Images that have changed since the search are rejected, unless `overrides` has `train`.
        """
        from sr_moo.training.losses.registry import select_retraining_loss  # imports torch

        if "train" in overrides:
            replaced_keys = {"train_lr", "val", "val_lr"}
        elif "val" in overrides:
            replaced_keys = {"val_lr"}
            verify_images(self.folder, self.metadata, ["training"])
        else:
            replaced_keys = set()
            verify_images(self.folder, self.metadata, ["training", "validation"])
        settings = {"scale": self.settings["scale"]}
        loss = None if "loss" in overrides else select_retraining_loss(self.settings.get("recipe loss"))
        if loss is not None:
            settings["loss"] = loss
        images = {key: value for key, value in self.metadata.images.items() if key not in replaced_keys}
        return settings | images | overrides

    def model(self, **selection: Any) -> Path:
        """Return the model file with the best-scoring stored weights of the network `pick(**selection)`."""
        store, row, best = RunStore(self.folder), self.pick(**selection), self.metadata.best
        network_id = int(row["id"])
        if best is None or best.id != network_id:
            if not self._is_retraining_worse(row):
                return self.model_path(network_id)
            log.info("Network %d scored lower when retrained, so its weights from the search are used.", network_id)
            return store.get_model_path(network_id)
        path = self.folder / BEST_MODEL_FILENAME
        if store.is_intact(path) or is_untracked_long_training(store, path, row["architecture"], best.steps):
            return path
        raise InputError(
            f"{path} is missing, or was modified after the run wrote it. Its search's command restores it."
        )

    def find_initial_model(self, id: int) -> Path | str | None:
        """Return the `init` that continues network `id`: its weights or else its parent, or None with no parent."""
        if id not in self.parents:
            return None
        is_stored = self.find_last_round(id) is not None or (self.front["id"] == id).any()
        return self.model(id=id) if is_stored else self.parents[id]

    def _is_retraining_worse(self, row: pd.Series) -> bool:
        """Return whether the finalist `row` scored lower than its weights from the search, and those are stored."""
        store, score = RunStore(self.folder), self.objective
        search_score = row.get(f"search_{score.column}")
        # A continued training keeps its initial weights itself, unless they are out of range.
        if search_score is None or self.metadata.keeps_latest_weights or self.continues_training:
            return False
        if score.sign * search_score >= score.sign * row[score.column]:
            return False
        return bool((self.search_front["id"] == row["id"]).any()) and store.has_model(store.get_model_path(row["id"]))

    def model_path(self, id: int) -> Path:
        """Return the model file of the front's member `id`, with the weights of its longest training in the search."""
        store = RunStore(self.folder)
        last_round = self.find_last_round(id)
        is_finalist = last_round is not None
        path = last_round[0] if last_round else store.get_model_path(id)
        if store.has_model(path):
            return path
        if store.get_digests(path) and (is_finalist or (self.front["id"] == id).any()):
            raise InputError(
                f"{path} is missing, or was modified after the run wrote it. Its search's command retrains it."
            )
        raise InputError(f"{self.folder} stores no weights for network {id}, only for its front. Train it first.")

    def find_last_round(self, id: int) -> tuple[Path, int] | None:
        """Return the latest model file of the finalist `id` and its steps since the evolution, or else None."""
        finalists, stored = self.finalists, self.metadata.finalists
        if finalists is None or stored is None or not (finalists["id"] == id).any():
            return None
        expected_steps, total_steps = self._get_row(id).get("final_steps", stored.steps), 0
        for stage, halving_round in zip(stored.get_stages(), stored.rounds, strict=True):
            total_steps += halving_round.steps
            if total_steps == expected_steps:
                return RunStore(self.folder).get_model_path(id, stage, halving_round.steps), total_steps
        return None

    def samples(self) -> dict[str, np.ndarray]:
        """Return a few validation crops, as "lr" and "hr"."""
        path = RunStore(self.folder).samples_path
        if not path.exists():
            raise InputError(f"{self.folder} has no sample crops. Its evaluator had no images, or they were deleted.")
        try:
            return safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is corrupt. Its search's command regenerates it.") from error

    def __repr__(self) -> str:
        return f"SearchResult({str(self.folder)!r}, {len(self.history)} networks, {len(self.front)} on the front)"


def _find_knee_point(points: np.ndarray) -> int:
    """Return the index of the knee point of the Pareto front `points` [networks, objectives], all minimized.

    After min-max normalization, it minimizes the first objective plus the mean of the others.
    """
    normalized = (points - points.min(0)) / (points.max(0) - points.min(0) + 1e-12)
    return int((normalized[:, 0] + normalized[:, 1:].mean(1)).round(9).argmin())


def load_run(path: PathLike | SearchResult) -> SearchResult:
    """Read the current state of the run in the directory `path`. Its search may still be running."""
    if isinstance(path, SearchResult):
        return path
    store = RunStore(Path(path).expanduser())
    if not store.path.exists():
        raise InputError(
            f"{path} is not a run: it has no {RUN_DATABASE} with a search in it. Pass a search's --out directory."
        )
    metadata = store.read_metadata()
    with store.detect_corruption():
        return _read_result(store, metadata)


def _read_result(store: RunStore, metadata: RunMetadata) -> SearchResult:
    history = add_gene_columns(store.read_history(), metadata.settings)
    finalists, trainings = None, history
    if metadata.finalists is not None:
        retrained = add_gene_columns(_read_rounds(store, metadata, metadata.finalists), metadata.settings)
        training_metrics = ObjectiveSpec.from_settings(metadata.settings).training_metrics
        score_columns = list(dict.fromkeys([PSNR.column, *training_metrics]))
        search_scores = history.set_index("id").filter(items=score_columns).add_prefix("search_")
        latest = retrained[retrained["failure"].isna()].drop_duplicates("id", keep="last").sort_values("id")
        finalists = latest.merge(search_scores, on="id")
        trainings = pd.concat([history, retrained.filter(items=history.columns)], ignore_index=True)
    failures = trainings[trainings["failure"].notna()]
    stored_values = metadata.to_stored()
    settings = stored_values.pop("settings")
    return SearchResult(store.directory, history, finalists, failures, settings, stored_values)


def _read_rounds(store: RunStore, metadata: RunMetadata, finalists: Finalists) -> pd.DataFrame:
    """Return a row for each training of `finalists`, by round. If they continue, `final_steps` totals its rounds."""
    tables, total_steps = [], 0
    for stage, halving_round in zip(finalists.get_stages(), finalists.rounds, strict=True):
        table = store.read_history(halving_round.ids, stage, halving_round.steps)
        total_steps += halving_round.steps
        tables.append(table.assign(final_steps=total_steps) if metadata.continues_training else table)
    return pd.concat(tables, ignore_index=True)
