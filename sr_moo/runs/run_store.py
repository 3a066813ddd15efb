"""The storage of a run: one SQLite database, and the files whose digests it records."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import ValidationError

from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.evaluation.records import FINAL, REPEAT, SEARCH, Evaluation, Request
from sr_moo.evaluation.store import EvaluationStore, get_definition_suffix
from sr_moo.runs.file_integrity import back_up_modified_file, compute_digest, matches_digest
from sr_moo.runs.finalist_selection import select_finalists
from sr_moo.runs.metadata import RunMetadata
from sr_moo.space import Architecture
from sr_moo.space.cost_constraints import SIZE_METRICS, compute_size_metrics
from sr_moo.utils.file_io import RUN_DATABASE, write_atomically

LATENCY_LIMIT_FAILURE = "too slow"
LEADING_COLUMNS = ("id", "architecture", "psnr", *SIZE_METRICS)
TRAILING_COLUMNS = ("generation", "seconds", "credits", "failure", "cause")

_HISTORY_QUERY = """
    SELECT id, c.architecture, params, multi_adds, trainable, generation,
        l.seconds AS latency, metrics, e.seconds, credits, failure, cause
    FROM candidates c
    LEFT JOIN evaluations e ON e.architecture = c.architecture AND stage = ? AND steps = ?
    LEFT JOIN latencies l ON l.architecture = c.architecture
"""
_MULTI_ADDS_QUERY = """
    SELECT e.rowid, metrics, multi_adds FROM evaluations e JOIN candidates USING (architecture) WHERE architecture = ?
"""


class RunStore(EvaluationStore):
    """The database and files of the run in `directory`.

    A network's id is its index in the order of proposal, so it does not depend on which worker finishes first.
    A file's digest is recorded before the file is written, and only files that match one are deleted or replaced.
    """

    tables = (
        *EvaluationStore.tables,
        "facts (name TEXT PRIMARY KEY, value TEXT)",
        "generations (generation INTEGER PRIMARY KEY, genomes TEXT)",
        "candidates (id INTEGER PRIMARY KEY, architecture TEXT UNIQUE, params INTEGER, multi_adds INTEGER, "
        "generation INTEGER, trainable INTEGER)",
        "files (name TEXT, digest TEXT, PRIMARY KEY (name, digest))",
    )

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / RUN_DATABASE)
        self.directory = directory
        self.models_directory = directory / "models"
        self.checkpoint_directory = directory / "checkpoints"
        self.samples_path = directory / "samples.safetensors"

    def _upgrade(self, database: sqlite3.Connection) -> None:
        """Migrate the schema of format 1 or 2, which identified finalists by seed and had no `trainable` column."""
        super()._upgrade(database)
        for (settings,) in database.execute("SELECT value FROM facts WHERE name = 'settings'").fetchall():
            seed = json.loads(settings)["training seed"]
            database.execute("UPDATE evaluations SET stage = ? WHERE seed != ?", (FINAL, seed))
            database.execute("INSERT INTO facts VALUES ('upgraded', 'true')")
        database.execute("ALTER TABLE candidates ADD COLUMN trainable INTEGER")
        database.execute("UPDATE candidates SET trainable = params")

    def find_metadata(self) -> RunMetadata | None:
        """Return the run's metadata, or None if no run has been started in the directory."""
        if not self.path.is_file():
            return None
        with self.transaction() as database:
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return None
            stored = {name: json.loads(value) for name, value in database.execute("SELECT name, value FROM facts")}
        if not stored:
            return None
        try:
            return RunMetadata.model_validate(stored)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise self.build_corruption_error(f"metadata entry '{key}': {first_error['msg']}") from error

    def read_metadata(self) -> RunMetadata:
        """Return the metadata of a run that has been started."""
        metadata = self.find_metadata()
        if metadata is None:
            raise self.build_corruption_error("it records no search")
        return metadata

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Store the fields that are set in `metadata`. Other stored keys keep their values."""
        rows = [(key, json.dumps(value)) for key, value in metadata.to_stored().items()]
        with self.transaction(write=True) as database:
            database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)

    @contextmanager
    def edit_metadata(self) -> Iterator[RunMetadata]:
        """Yield the run's metadata, and store it with the fields that the caller assigns.

        The caller must hold the lock on the run directory, and record no generation inside the block.
        """
        metadata = self.read_metadata()
        yield metadata
        self.write_metadata(metadata)

    def get_genomes(self, generation: int) -> np.ndarray | None:
        """Return the genomes of `generation`, with shape [individuals, genes], or None if it is not recorded."""
        with self.transaction() as database:
            row = database.execute("SELECT genomes FROM generations WHERE generation = ?", (generation,)).fetchone()
            return None if row is None else np.array(json.loads(row[0]))

    def count_generations(self) -> int:
        with self.transaction() as database:
            return database.execute("SELECT count(*) FROM generations").fetchone()[0]

    def get_architectures(self) -> dict[int, str]:
        """Return the architecture text of every candidate, by id."""
        with self.transaction() as database:
            return dict(database.execute("SELECT id, architecture FROM candidates"))

    def record_generation(
        self, generation: int, genomes: np.ndarray, architectures: Sequence[Architecture], scale: int
    ) -> None:
        """Store the `genomes` [individuals, genes] of `generation`, and its new `architectures` sized at `scale`."""
        rows = [
            {"text": str(architecture), "generation": generation, **compute_size_metrics(architecture, scale)}
            for architecture in architectures
        ]
        with self.transaction(write=True) as database:
            database.execute("INSERT INTO generations VALUES (?, ?)", (generation, json.dumps(genomes.tolist())))
            database.executemany(
                "INSERT OR IGNORE INTO candidates VALUES (NULL, :text, :params, :multi_adds, :generation, :trainable)",
                rows,
            )
            # New candidates invalidate the selection of finalists. Their evaluations remain, for reuse.
            database.execute("UPDATE facts SET value = 'null' WHERE name IN ('finalists', 'versus')")

    def get_parameter_counts(self) -> dict[str, int]:
        """Return the parameter count of every candidate, by architecture text."""
        with self.transaction() as database:
            return dict(database.execute("SELECT architecture, params FROM candidates"))

    def update_block_digests(self, architectures: Iterable[Architecture], scale: int) -> None:
        """Key the results of `architectures` by their blocks' current digests, and recount Multi-Adds at `scale`."""
        meter_name = self.read_metadata().settings["latency"]
        with self.transaction(write=True) as database:
            for architecture in architectures:
                text, digests = str(architecture), get_definition_suffix(architecture)
                multi_adds = architecture.cost(scale).multi_adds
                rows = database.execute(_MULTI_ADDS_QUERY, (text,)).fetchall()
                for row_id, metrics_json, previous_multi_adds in rows:
                    metrics = json.loads(metrics_json)
                    # A count that differs from the candidate's was returned by the evaluator, and is retained.
                    if metrics["multi_adds"] == previous_multi_adds:
                        metrics["multi_adds"] = multi_adds
                    database.execute(
                        "UPDATE evaluations SET evaluator = ?, metrics = ? WHERE rowid = ?",
                        (digests, json.dumps(metrics), row_id),
                    )
                database.execute("UPDATE candidates SET multi_adds = ? WHERE architecture = ?", (multi_adds, text))
                meter_key = f"{meter_name}{digests}"
                database.execute("UPDATE latencies SET meter = ? WHERE architecture = ?", (meter_key, text))

    def read_history(
        self, ids: Iterable[int] | None = None, stage: str = SEARCH, steps: int | None = None
    ) -> pd.DataFrame:
        """Return one row for each network that was trained, failed, or exceeded the latency limit before training.

        `ids` restricts the networks. All evaluations are of one `stage` and `steps`, by default the evolution's.
        """
        settings = self.read_metadata().settings
        objective_spec = ObjectiveSpec.from_settings(settings)
        max_latency = objective_spec.get_upper_bound(LATENCY.column) or np.inf
        id_filter = "" if ids is None else f"WHERE id IN ({','.join(str(int(network_id)) for network_id in ids)})"
        rows = []
        metric_names = set(objective_spec.metrics)
        with self.transaction() as database:
            database.row_factory = sqlite3.Row
            cursor = database.execute(f"{_HISTORY_QUERY} {id_filter} ORDER BY id", (stage, steps or settings["steps"]))
            for row in map(dict, cursor):
                if row["metrics"] is not None:
                    metrics = json.loads(row["metrics"])
                    metric_names.update(metrics)
                    rows.append(row | metrics | {"credits": tuple(json.loads(row["credits"]))})
                elif (row["latency"] or 0) >= max_latency:
                    rows.append(row | {"credits": (), "failure": LATENCY_LIMIT_FAILURE})
        rows = list(map(objective_spec.convert_to_output_size, rows))
        extra_columns = sorted(metric_names - set(LEADING_COLUMNS), key=lambda name: (name != "ssim", name))
        dtypes = dict.fromkeys(("id", *SIZE_METRICS, "generation"), "int64")
        dtypes |= dict.fromkeys(("psnr", *extra_columns, "seconds"), "float64")
        return pd.DataFrame(rows, columns=[*LEADING_COLUMNS, *extra_columns, *TRAILING_COLUMNS]).astype(dtypes)

    def get_model_path(self, network_id: int, stage: str = SEARCH, steps: int | None = None) -> Path:
        """Return the path for the weights of `network_id` after `steps` steps in `stage`, which may not exist."""
        suffix = "" if stage == SEARCH else f"-{stage}-{steps}"
        return self.models_directory / f"{network_id}{suffix}.safetensors"

    def _compute_checkpoint_path(self, request: Request) -> Path:
        digest = compute_digest(repr(self._key(request)).encode())
        return self.checkpoint_directory / f"{digest[:32]}.checkpoint"

    def get_checkpoint_path(self, request: Request) -> Path:
        self.checkpoint_directory.mkdir(exist_ok=True)
        return self._compute_checkpoint_path(request).absolute()

    def add(self, request: Request, evaluation: Evaluation) -> None:
        # The weights are written first, so that a recorded score always has them.
        if evaluation.model is not None and request.stage != REPEAT:
            with self.transaction() as database:
                query = "SELECT id FROM candidates WHERE architecture = ?"
                (network_id,) = database.execute(query, (str(request.architecture),)).fetchone()
            self.write_file(self.get_model_path(network_id, request.stage, request.steps), evaluation.model)
        super().add(request, evaluation)
        if evaluation.settles(request):
            self._compute_checkpoint_path(request).unlink(missing_ok=True)

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def get_digests(self, path: Path) -> set[str]:
        """Return the digests of every content that the run has written to `path`."""
        with self.transaction() as database:
            rows = database.execute("SELECT digest FROM files WHERE name = ?", (self._get_relative_name(path),))
            return {digest for (digest,) in rows}

    def is_intact(self, path: Path) -> bool:
        """Return whether `path` exists with a content that the run wrote."""
        return path.is_file() and matches_digest(path, self.get_digests(path))

    def record_digest(self, path: Path, content: bytes) -> None:
        """Record `content` as written to `path` by the run."""
        with self.transaction(write=True) as database:
            row = self._get_relative_name(path), compute_digest(content)
            database.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", row)

    def has_model(self, path: Path) -> bool:
        """Return whether the model file `path` is usable. A run of format 1 or 2 has no digests to check."""
        return self.is_intact(path) or (path.exists() and not self.read_metadata().has_file_digests)

    def write_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path` atomically. An existing file that the run did not write is backed up first."""
        if path.exists():
            back_up_modified_file(path, self.get_digests(path))
        self.record_digest(path, content)
        write_atomically(path, content)

    def prune_models(self) -> None:
        """Delete the weights of dominated networks, which cannot return to the Pareto front, unless they train on."""
        stored_ids = [int(path.stem) for path in self.models_directory.glob("*.safetensors") if path.stem.isdecimal()]
        if stored_ids:
            rows, metadata = self.read_history(stored_ids), self.read_metadata()
            retained_ids = set(metadata.objective_spec.compute_pareto_front(rows)["id"])
            if metadata.continues_training:
                retained_ids.update(select_finalists(metadata, rows)["id"])
            for network_id in set(rows["id"]) - retained_ids:
                path = self.get_model_path(network_id)
                if self.is_intact(path):
                    path.unlink()
        with suppress(OSError):
            self.checkpoint_directory.rmdir()  # fails unless it is empty
