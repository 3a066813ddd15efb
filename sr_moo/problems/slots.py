"""The base class that makes the block operators usable on any problem of slots and choices."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymoo.core.problem import ElementwiseProblem

from sr_moo.space.genome import decode_chain, encode_genome, get_genome_bounds
from sr_moo.utils.errors import InputError


@dataclass(frozen=True)
class SlotSpace:
    kinds: tuple[Hashable, ...]
    slots: int
    min_active: int
    variants: tuple[tuple[()]] = ((),)

    def encode(self, solution: Sequence[Hashable]) -> np.ndarray:
        if not self.min_active <= len(solution) <= self.slots or not set(solution) <= set(self.kinds):
            raise InputError(f"A solution must list {self.min_active} to {self.slots} of the choices, got {solution}.")
        return encode_genome([self.kinds.index(choice) for choice in solution], self)


class SlotProblem(ElementwiseProblem):
    """A problem whose solutions are lists of `min_active` (by default `slots`) to `slots` of the `choices`.

    Choices that are tuples or frozen dataclasses share credits with choices that have similar fields.
    """

    def __init__(
        self, choices: Iterable[Hashable], slots: int, min_active: int | None = None, **pymoo_options: Any
    ) -> None:
        try:
            distinct_choices = tuple(dict.fromkeys(choices))
        except TypeError as error:
            raise InputError(f"choices must be hashable ({error}). Use tuples or frozen dataclasses.") from error
        if min_active is None:
            min_active = slots
        if not distinct_choices or not 1 <= min_active <= slots:
            raise InputError(
                f"Expected at least one choice and 1 <= min_active <= slots, got {len(distinct_choices)} choices, "
                f"min_active={min_active} and slots={slots}."
            )
        self.space = SlotSpace(distinct_choices, slots, min_active)
        super().__init__(**get_genome_bounds(self.space), **pymoo_options)

    def decode(self, genome: np.ndarray) -> list[Any]:
        return [self.space.kinds[index] for index in decode_chain(genome)]

    @abstractmethod
    def score(self, chosen: Sequence[Any]) -> dict[str, Any]:
        """Return pymoo's "F", any "G", and "credits": how much each of `chosen` improved the first objective."""

    def _evaluate(self, x: np.ndarray, out: dict[str, Any], *_: Any, **__: Any) -> None:
        solution = self.decode(x)
        out.update(self.score(solution))
        credits = np.asarray(() if out.get("credits") is None else out["credits"], float)
        if len(credits) not in (0, len(solution)):
            raise InputError(
                f"score() returned {len(credits)} credits for {len(solution)} choices. Expected one each, or none."
            )
        out["credits"] = np.pad(credits, (0, self.space.slots - len(credits)), constant_values=np.nan)
