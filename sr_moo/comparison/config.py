"""The configuration of a comparison: methods, algorithms, paired seeds and an equal evaluation budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sr_moo.evaluation import Abilities, Evaluator
from sr_moo.evaluation.capabilities import get_evaluator_settings
from sr_moo.evaluation.objectives import LATENCY
from sr_moo.evaluation.table import TABLES, TableEvaluator
from sr_moo.nas.factories import TRAINING_KEYS, reject_unused_settings, validate_custom_evaluator_settings
from sr_moo.settings.declarations import SEARCH_ONLY_SETTINGS
from sr_moo.settings.study import Study, build_study
from sr_moo.space import BlockKind, SearchSpace
from sr_moo.utils.errors import InputError, format_suggestion
from sr_moo.utils.validation import validate_integer

MAX_SEEDS = 10_000
MAX_EVALUATIONS = 10_000
TABLE_POPULATION = 8
# The GA's default constraint, for which about half of the table's networks are feasible.
TABLE_MAX_PARAMS = {"inherited": 13_000, "dense": 105_000, "light": 8_500}
_DEFAULT_TABLE = "inherited"
_OPTIONAL_METHODS = ("paper", "random-search")
_REQUIRED_METHODS = ("guided", "random")
_DEFAULT_GENERATIONS = 12


@dataclass(frozen=True)
class ExperimentConfig:
    """The searches of a comparison: one for each algorithm in `studies`, each of `methods` and each seed.

    If `evaluator` is None, it is built from `first_study`. `table` names the lookup table, if one replaces training.
    """

    studies: dict[str, Study]
    evaluator: Evaluator | None
    table: str | None
    seed_count: int
    evaluation_count: int
    methods: list[str]

    @property
    def first_study(self) -> Study:
        return next(iter(self.studies.values()))

    def to_settings(self, evaluator: Evaluator) -> dict[str, Any]:
        """Return the settings that comparison.json records, including those of `evaluator`."""
        algorithm_fields = {"max_params", "max_multi_adds", "elites"}
        return {
            "seeds": self.seed_count,
            "evaluations": self.evaluation_count,
            "methods": self.methods,
            **self.first_study.model_dump(include={"seed", "population", "objectives", "limits"}),
            **{algorithm: study.model_dump(include=algorithm_fields) for algorithm, study in self.studies.items()},
            "steps": int(evaluator.steps),
            **get_evaluator_settings(evaluator),
            **self.first_study.space.recorded(),
        }


def build_experiment_config(
    settings: dict[str, Any],
    custom_blocks: Sequence[BlockKind],
    *,
    evaluator: Evaluator | None,
    seeds: int | None,
    evaluations: int | None,
    methods: Sequence[str] | None,
    table: str | None,
    default_space: SearchSpace | None,
) -> ExperimentConfig:
    """Validate the arguments of `compare` and apply their defaults.

    `settings` are the search settings that the user provided. `default_space`, which is that of a stored comparison,
    replaces the preset's search space, and selects the table that has it.
    """
    for key in SEARCH_ONLY_SETTINGS:
        if key in settings:
            raise InputError(f"'{key}' is a setting of a search, not of a comparison, got {settings[key]!r}. Omit it.")
    if evaluator is None and not settings.keys() & {"train", "preset"}:
        evaluator = _build_table_evaluator(table or _select_default_table(default_space), settings, custom_blocks)
        table = evaluator.table
        settings = {"population": TABLE_POPULATION, "space": evaluator.space, **settings}
    elif table is not None:
        raise InputError(
            f"table={table!r} trains nothing, so it cannot be combined with train, preset or evaluator. Omit one."
        )

    studies = _build_studies(settings, custom_blocks, default_space)
    first_study = next(iter(studies.values()))
    has_latencies = table and evaluator and Abilities.from_evaluator(evaluator).offers_latency
    if LATENCY.column in first_study.goals.metrics and not has_latencies:
        raise InputError(
            f"A comparison has latencies only on the table '{_DEFAULT_TABLE}'. "
            f"Its objectives and limits must not use latency otherwise, got {list(first_study.goals.metrics)}."
        )
    if table and "ga" in studies and not first_study.goals.limits:
        studies["ga"] = studies["ga"].model_copy(update={"max_params": TABLE_MAX_PARAMS[table]})
    if evaluator is not None:
        validate_custom_evaluator_settings(first_study, settings, evaluator)

    if seeds is None:
        seeds = 20 if table else 3
    population = first_study.population
    if evaluations is None:
        evaluations = population * (first_study.generations if "generations" in settings else _DEFAULT_GENERATIONS)
    return ExperimentConfig(
        studies=studies,
        evaluator=evaluator,
        table=table,
        seed_count=validate_integer("seeds", seeds, minimum=1, maximum=MAX_SEEDS),
        evaluation_count=validate_integer("evaluations", evaluations, minimum=population, maximum=MAX_EVALUATIONS),
        methods=_resolve_methods(methods, getattr(evaluator, "has_credits", not first_study.is_near_parents)),
    )


def _select_default_table(stored_space: SearchSpace | None) -> str:
    matching_tables = (table for table in TABLES if stored_space and TableEvaluator(table=table).space == stored_space)
    return next(matching_tables, _DEFAULT_TABLE)


def _build_table_evaluator(table: str, settings: dict[str, Any], custom_blocks: Sequence[BlockKind]) -> TableEvaluator:
    unused_keys = settings.keys() & {*TRAINING_KEYS, "space"}
    if custom_blocks:
        unused_keys.add("blocks")
    reject_unused_settings(unused_keys, "on the table. To train the networks, pass --train or --preset.")
    return TableEvaluator(table=table)


def _build_studies(
    settings: dict[str, Any], custom_blocks: Sequence[BlockKind], default_space: SearchSpace | None
) -> dict[str, Study]:
    """Build a study for the algorithm in `settings`, or one each for NSGA-II and the GA if it names none."""
    algorithm_overrides: list[dict[str, Any]] = [{}]
    if "algorithm" not in settings:
        algorithm_overrides = [{"algorithm": "nsga2", "elites": None}, {"algorithm": "ga"}]
    studies = [
        build_study(None, settings | overrides, custom_blocks, default_space=default_space)
        for overrides in algorithm_overrides
    ]
    if LATENCY in studies[0].goals.objectives:  # the GA takes latency only as a limit
        studies = studies[:1]
    return {study.algorithm: study for study in studies}


def _resolve_methods(methods: Sequence[str] | None, has_credits: bool) -> list[str]:
    """Return the required methods followed by `methods`, which default to all that apply, without duplicates."""
    if methods is None:
        methods = [method for method in _OPTIONAL_METHODS if has_credits or method != "paper"]
    requested = [methods] if isinstance(methods, str) else list(methods)
    known = (*_REQUIRED_METHODS, *_OPTIONAL_METHODS)
    for method in requested:
        if method not in known:
            raise InputError(f"methods must name search methods, got {method!r}. {format_suggestion(method, known)}")
    if "paper" in requested and not has_credits:
        raise InputError(
            "The method 'paper' needs credits, which networks with inherited weights do not report. "
            "Pass --table dense, or train from scratch."
        )
    return list(dict.fromkeys([*_REQUIRED_METHODS, *requested]))
