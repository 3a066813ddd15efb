"""The evaluation cache: a SQLite database to which each result is committed as it arrives."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from sr_moo.evaluation.capabilities import get_evaluator_settings
from sr_moo.evaluation.records import SEARCH, Evaluation, Evaluator, Failure, Request
from sr_moo.space import Architecture
from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.file_io import PathLike

FORMAT_VERSION = 3
_CORRUPTION_ERRORS = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")
_KEY_CONDITION = "evaluator = ? AND architecture = ? AND stage = ? AND steps = ? AND seed = ?"
_INSERT_EVALUATION = "INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


def get_definition_suffix(architecture: Architecture) -> str:
    """Return the digests of the custom blocks in `architecture` as a cache-key suffix, or "" if it has none."""
    return "".join(f" {digest}" for digest in architecture.compute_definition_digests().values())


class EvaluationStore:
    """The evaluations in `path` of one `evaluator`, which is a digest of its settings. Evaluators may share a file.

    A file of an earlier format is read through an in-memory copy, and is migrated by the first write.
    """

    tables: tuple[str, ...] = (
        """evaluations (
            evaluator TEXT, architecture TEXT, stage TEXT, steps INTEGER, seed INTEGER,
            metrics TEXT, credits TEXT, seconds REAL, failure TEXT, cause TEXT,
            PRIMARY KEY (architecture, evaluator, stage, steps, seed))""",
        "latencies (meter TEXT, architecture TEXT, scale INTEGER, seconds REAL, "
        "PRIMARY KEY (architecture, meter, scale))",
    )

    def __init__(self, path: Path, evaluator: str = "") -> None:
        self.path = path
        self.evaluator = evaluator

    @classmethod
    def open_cache(cls, evaluator: Evaluator, directory: PathLike) -> Self:
        """Return the store for the settings of `evaluator` in the cache `directory`."""
        settings_json = json.dumps(get_evaluator_settings(evaluator), sort_keys=True)
        digest = hashlib.sha256(settings_json.encode()).hexdigest()
        return cls(Path(directory).expanduser() / "evaluations.sqlite", digest)

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.transaction(write=True) as database:
            self._create_tables(database)

    def _create_tables(self, database: sqlite3.Connection) -> None:
        for table in self.tables:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _upgrade(self, database: sqlite3.Connection) -> None:
        """Migrate the schema of formats 1 and 2, which had a column for each metric and no stages."""
        cursor = database.execute("SELECT * FROM evaluations")
        columns = [description[0] for description in cursor.description]
        rows = [dict(zip(columns, values, strict=True)) for values in cursor.fetchall()]
        database.execute("DROP TABLE evaluations")
        self._create_tables(database)
        for row in rows:
            metrics = {key: row[key] for key in ("psnr", "ssim", "params", "multi_adds") if row.get(key) is not None}
            key = row["evaluator"], row["architecture"], SEARCH, row["steps"], row["seed"]
            values = json.dumps(metrics), row["credits"], row["seconds"], row["failure"], row["cause"]
            database.execute(_INSERT_EVALUATION, (*key, *values))

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a connection in a transaction, which takes the write lock at once if `write` is set."""
        # A new connection each time keeps the store thread-safe and picklable. WAL fails on network file systems.
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database, database:
                database.execute("PRAGMA trusted_schema = OFF")
                database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                self._ensure_current_format(database, write)
                with nullcontext() if write else self.detect_corruption():
                    yield database
        except UnicodeDecodeError as error:  # SQLite's message quotes a corrupt schema
            raise self.build_corruption_error("its schema is not UTF-8") from error
        except sqlite3.DatabaseError as error:
            # Python's error for a text that is not UTF-8 has no SQLite error name.
            if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_CORRUPTION_ERRORS):
                raise self.build_corruption_error(str(error)) from error
            raise RunError(
                f"Cannot use {self.path}: {error}. Completed evaluations are saved: fix the cause and run this again."
            ) from error

    def _ensure_current_format(self, database: sqlite3.Connection, write: bool) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer sr-moo. Upgrade sr-moo.")
        if version == 0 and database.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise InputError(f"{self.path} is another program's database. Choose another directory.")
        if 0 < version < FORMAT_VERSION:
            if not write:
                content = database.serialize()
                database.rollback()
                database.deserialize(content)
            with self.detect_corruption():
                self._upgrade(database)

    @contextmanager
    def detect_corruption(self) -> Iterator[None]:
        """Report a stored value that cannot be decoded as a corrupt database, which SQLite itself does not detect."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise self.build_corruption_error(f"{type(error).__name__}: {error}") from error

    def build_corruption_error(self, reason: str) -> InputError:
        return InputError(f"{self.path} is corrupt ({reason}). Restore it from a copy, or choose another directory.")

    def _key(self, request: Request) -> tuple[str, str, str, int, int]:
        evaluator = self.evaluator + get_definition_suffix(request.architecture)
        return evaluator, str(request.architecture), request.stage, request.steps, request.seed

    def find(self, requests: Iterable[Request]) -> dict[Request, Evaluation]:
        """Return the stored evaluation of each of `requests` that has one."""
        query = f"SELECT metrics, credits, seconds, failure, cause FROM evaluations WHERE {_KEY_CONDITION}"
        evaluations = {}
        with self.transaction() as database:
            for request in requests:
                for metrics, credits, seconds, failure, cause in database.execute(query, self._key(request)):
                    evaluation = Evaluation(
                        credits=tuple(json.loads(credits)),
                        seconds=seconds,
                        failure=failure and Failure(failure),
                        cause=cause,
                    )
                    evaluations[request] = evaluation.with_values(json.loads(metrics))
        return evaluations

    def add(self, request: Request, evaluation: Evaluation) -> None:
        self.add_evaluations({request: evaluation})

    def add_evaluations(self, evaluations: Mapping[Request, Evaluation]) -> None:
        """Insert or replace `evaluations` in one transaction, without their models."""
        with self.transaction(write=True) as database:
            for request, evaluation in evaluations.items():
                metrics, credits = json.dumps(evaluation.values), json.dumps(evaluation.credits)
                values = metrics, credits, evaluation.seconds, evaluation.failure, evaluation.cause
                database.execute(_INSERT_EVALUATION, (*self._key(request), *values))

    def get_checkpoint_path(self, request: Request) -> Path | None:
        """Return None: processes that share a cache may train the same `request` concurrently."""
        return None

    def delete_failures(self, requests: Iterable[Request]) -> None:
        statement = f"DELETE FROM evaluations WHERE {_KEY_CONDITION} AND failure IS NOT NULL"
        with self.transaction(write=True) as database:
            database.executemany(statement, map(self._key, requests))

    def find_latency(self, meter: str, architecture: str, scale: int) -> float | None:
        query = "SELECT seconds FROM latencies WHERE meter = ? AND architecture = ? AND scale = ?"
        with self.transaction() as database:
            row = database.execute(query, (meter, architecture, scale)).fetchone()
        return None if row is None else row[0]

    def add_latency(self, meter: str, architecture: str, scale: int, seconds: float) -> None:
        """Store `seconds`, unless this key has an earlier measurement."""
        statement = "INSERT OR IGNORE INTO latencies VALUES (?, ?, ?, ?)"
        with self.transaction(write=True) as database:
            database.execute(statement, (meter, architecture, scale, seconds))
