"""Run metadata: the typed state of a run, stored as one JSON value per key in the SQLite table `facts`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from sr_moo.data.response_digest import CUSTOM_PREFIX
from sr_moo.evaluation.objective_spec import ObjectiveSpec
from sr_moo.evaluation.records import FINAL
from sr_moo.runs.baseline_comparison import BaselineComparison, is_within_limits
from sr_moo.runs.migration import migrate_settings

_REQUIRED_SETTINGS = {"algorithm", "scale", "steps", "start_from"}


def _stored_as(key: str, default: Any) -> Any:
    """Return an optional field that is stored under `key` instead of its name."""
    return Field(default=default, alias=key)


class StoredModel(BaseModel):
    """A model whose stored keys are its fields' aliases. Unknown keys are preserved."""

    model_config = ConfigDict(
        extra="allow", validate_by_name=True, validate_assignment=True, ser_json_inf_nan="constants", defer_build=True
    )

    def to_stored(self) -> dict[str, Any]:
        """Return the JSON values of the fields that were read or assigned, by stored key."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Round(StoredModel):
    """A round of successive halving: the `ids` of the networks that trained for `steps` steps in it."""

    steps: int
    ids: list[int]


class Finalists(Round):
    """The first round after the evolution, and the `later_rounds`, each of which continues the one before."""

    later_rounds: list[Round] = _stored_as("later rounds", default=[])

    @classmethod
    def from_rounds(cls, rounds: Sequence[Round]) -> Self:
        first_round, *later_rounds = rounds
        return cls(steps=first_round.steps, ids=first_round.ids, later_rounds=later_rounds)

    @property
    def rounds(self) -> list[Round]:
        return [self, *self.later_rounds]

    def get_stages(self) -> list[str]:
        """Return each round's stage. It lists the earlier rounds' steps, so a key identifies the initial weights."""
        steps = [str(halving_round.steps) for halving_round in self.rounds]
        return ["-".join([FINAL, *steps[:index]]) for index in range(len(steps))]


class BudgetSchedule(StoredModel):
    """The allocation of a time budget. A field is None until the search reaches the stage that it sizes.

    `overhead_steps` is the time of building and validating a candidate, in units of one of its training steps.
    `second_training_steps` stays None if only one network has a long training.
    """

    generation_count: int | None = _stored_as("generations", default=None)
    finalist_count_and_steps: tuple[int, int] | None = _stored_as("finalists", default=None)
    later_round_steps: list[int] = _stored_as("later rounds", default=[])
    overhead_steps: float = _stored_as("overhead steps", default=0)
    long_training_steps: int | None = _stored_as("best steps", default=None)
    second_training_steps: int | None = _stored_as("second steps", default=None)
    elapsed_seconds: float = _stored_as("seconds", default=0)


class Validation(NamedTuple):
    """A model's `scores` on whole validation images, which are empty if its outputs were too far out of range."""

    scores: dict[str, float]
    is_in_range: bool


class LongTraining(StoredModel):
    """The length and scores of a budgeted search's long training. `diverged` is the cause of a divergence."""

    steps: int
    diverged: str | None = None
    psnr: float | None = None
    ssim: float | None = None


class BestModel(StoredModel):
    """The origin and scores of best.safetensors. `SearchResult.best` describes the fields."""

    id: int
    stage: str | None = None
    steps: int
    psnr: float | None = None
    ssim: float | None = None
    bicubic_psnr: float | None = None
    bicubic_ssim: float | None = None
    long_training: LongTraining | None = None
    out_of_range: list[str] = []


class RunMetadata(StoredModel):
    """The state of a run, apart from its generations, evaluations and file digests.

    - `settings` determine what a score means, and must be equal for a resume.
    - `start_from` is that setting as it was provided; `settings["start_from"]` has the resolved architectures.
    - `images` are the keywords with which `train` loads the same images.
    - `versions` has one entry for each distinct set of library versions that has run the search.
    - `finished` covers the stages up to the baseline comparison, and not the long training.
    - `has_file_digests` is False for a run of format 1 or 2 until it is resumed; `is_upgraded` stays True.
    - `continues_training` is whether finalists and the long training continue from their weights, and do not restart.
    - `baseline_variants` are the baselines' variants that fill the limits, and `parents` the inherited models by id.
    - `source_models` are the teacher, and the pretrained models behind it or behind a user's parent.
    - `baseline_comparison` is from the finalists, and `long_comparison` from two long trainings of equal time.
    - `validations` are keyed by the digest of a model file, and `divergences` by its name.
    """

    settings: dict[str, Any]
    torch_version: str | None = _stored_as("torch", default=None)
    preset: str | None = None
    start_from: list[str]
    images: dict[str, Any]
    bicubic_psnr: float | None
    bicubic_ssim: float | None = None
    versions: list[dict[str, str]] = []
    finished: bool
    finalists: Finalists | None
    has_file_digests: bool = _stored_as("records files", default=False)
    is_upgraded: bool = _stored_as("upgraded", default=False)
    baselines: list[str] | None = None
    baseline_variants: list[str] = _stored_as("baseline variants", default=[])
    continues_training: bool = _stored_as("continues training", default=False)
    parents: dict[int, str] = {}
    source_models: list[str] = _stored_as("source models", default=[])
    baseline_comparison: BaselineComparison | None = _stored_as("versus", default=None)
    long_comparison: BaselineComparison | None = _stored_as("versus after long trainings", default=None)
    schedule: BudgetSchedule | None = _stored_as("plan", default=None)
    validations: dict[str, Validation] = _stored_as("whole image validations", default={})
    divergences: dict[str, str] = {}
    best: BestModel | None = None

    @property
    def keeps_latest_weights(self) -> bool:
        """Whether the run has a custom loss, which may lower the score on purpose, so that no score selects weights."""
        return str(self.settings.get("recipe loss")).startswith(CUSTOM_PREFIX)

    @property
    def objective_spec(self) -> ObjectiveSpec:
        return ObjectiveSpec.from_settings(self.settings)

    @property
    def within_limits(self) -> bool:
        """Whether networks are compared by score within limits on cost, instead of at matched cost."""
        return is_within_limits(self.settings["algorithm"], self.objective_spec)

    @field_validator("settings")
    @classmethod
    def _validate_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if missing_keys := _REQUIRED_SETTINGS - settings.keys():
            raise ValueError(f"the key '{min(missing_keys)}' is missing")
        return migrate_settings(settings)
