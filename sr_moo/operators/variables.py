"""The adapter that represents a pymoo problem's integer, binary and Choice variables as always-active slots."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from pymoo.core.problem import Problem
from pymoo.core.variable import Binary, Choice, Integer

from sr_moo.surrogate.feature_encoding import VariableFeatures
from sr_moo.surrogate.variable_embedding import VariableEmbedding
from sr_moo.utils.errors import InputError

_MAX_DOMAIN_SIZE = 10_000
_MAX_CREDIT_MATRIX_SIZE = 1_000_000


def has_slots(problem: Problem) -> bool:
    return hasattr(getattr(problem, "space", None), "min_active")


def check_slots(problem: Problem) -> None:
    if not has_slots(problem):
        raise InputError(
            f"{type(problem).__name__} has no slots and choices. Use sr-moo's mutations with pymoo's sampling, "
            "crossover and algorithms, or subclass sr_moo.problems.SlotProblem."
        )


def _build_integer_domain(name: Any, lower: Any, upper: Any) -> range:
    if lower is None or upper is None or not 0 <= np.floor(upper) - np.ceil(lower) < _MAX_DOMAIN_SIZE:
        raise InputError(
            f"The bounds of variable {name!r} must span 1 to {_MAX_DOMAIN_SIZE:,} values, got {lower} to {upper}."
        )
    return range(int(np.ceil(lower)), int(np.floor(upper)) + 1)


def _build_domain(name: Any, variable: Any) -> Sequence[Any] | None:
    match variable:
        case Choice():
            return list(variable.options)
        case Integer():
            return _build_integer_domain(name, *variable.bounds)
        case Binary():
            return range(2)
    return None


def _build_domains_from_bounds(problem: Problem, has_boolean_solutions: bool) -> dict[Any, Sequence[Any] | None]:
    is_binary = has_boolean_solutions or np.issubdtype(problem.vtype, np.bool_)
    if problem.vtype is not None and not (is_binary or np.issubdtype(problem.vtype, np.integer)):
        raise InputError(
            f"{type(problem).__name__} has real variables (vtype={problem.vtype}). If they are integers, set vtype=int."
        )
    lower, upper = (0, 1) if is_binary else (problem.xl, problem.xu)
    bounds = zip(np.broadcast_to(lower, problem.n_var), np.broadcast_to(upper, problem.n_var), strict=True)
    return {index: _build_integer_domain(index, *variable_bounds) for index, variable_bounds in enumerate(bounds)}


def _find_choice_index(domain: Sequence[Any], value: Any) -> int:
    # pymoo samples through an array, which converts the numbers of a mixed list to strings.
    return domain.index(value) if value in domain else list(map(str, domain)).index(str(value))


class VariableSpace:
    """A `GenomeSpace` with one slot per variable, whose gene is an index into the variable's domain.

    A real variable has the domain None and the constant gene 0. With `has_boolean_solutions` the variables are binary
    whatever `problem` declares: pymoo's ZDT5 declares real ones.
    """

    variants = ((),)

    def __init__(self, problem: Problem, has_boolean_solutions: bool = False) -> None:
        variables = getattr(problem, "vars", None)
        self._has_declared_types = bool(variables) or problem.vtype is not None
        if variables:
            self.domains = {name: _build_domain(name, variable) for name, variable in variables.items()}
        else:
            self.domains = _build_domains_from_bounds(problem, has_boolean_solutions)
        self.domain_sizes = np.array([len(domain) if domain else 1 for domain in self.domains.values()])
        self.kinds = range(max(self.domain_sizes))
        self.slots = self.min_active = len(self.domains)
        if len(self.kinds) * self.slots > _MAX_CREDIT_MATRIX_SIZE:
            raise InputError(
                f"{self.slots:,} variables of up to {len(self.kinds):,} values need more than "
                f"{_MAX_CREDIT_MATRIX_SIZE:,} credits. Narrow the bounds."
            )
        self.valid_mask = np.arange(len(self.kinds))[:, None] < self.domain_sizes
        self.is_integer = np.array([isinstance(domain, range) for domain in self.domains.values()])
        self.real_names = [name for name, domain in self.domains.items() if domain is None]
        self._names = list(self.domains)
        self._lower_bounds = np.array([getattr(domain, "start", 0) for domain in self.domains.values()])

    @cached_property
    def features(self) -> VariableFeatures:
        """The sparse feature encoder, which shares reported credits between values."""
        return VariableFeatures(self._list_feature_domains())

    @cached_property
    def embedding(self) -> VariableEmbedding:
        """The dense feature encoder of the surrogates."""
        return VariableEmbedding(self._list_feature_domains())

    def get_slots(self, problem: Problem) -> list[int]:
        """Return the slots of the variables of `problem`, which MixedVariableMating restricts to one type."""
        names = list(getattr(problem, "vars", None) or self.domains)
        for name in names:
            if self.domains[name] is None:
                raise InputError(f"Variable {name!r} is real. Use a pymoo mutation, such as PM(), for Real variables.")
        slot_by_name = {name: slot for slot, name in enumerate(self.domains)}
        return [slot_by_name[name] for name in names]

    def encode_solution(self, solution: Any) -> np.ndarray:
        """Return the (slot_count,) value indices of `solution`, which is an array or a dictionary by name."""
        if isinstance(solution, dict):
            solution = np.fromiter((solution[name] for name in self.domains), object)
        return self.encode(np.asarray(solution)[None], np.arange(self.slots))[0]

    def encode(self, values: np.ndarray, slots: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the (row_count, slot_count) indices of `values`, which has a column for each of `slots`."""
        slots = np.asarray(slots)
        indices = np.zeros((len(values), self.slots), int)
        is_integer = self.is_integer[slots]
        indices[:, slots[is_integer]] = self._encode_integers(values[:, is_integer].astype(float), slots[is_integer])
        for column in np.flatnonzero(~is_integer):
            domain = self.domains[self._names[slots[column]]]
            if domain is not None:
                indices[:, slots[column]] = [_find_choice_index(domain, value) for value in values[:, column]]
        return indices

    def decode(self, indices: np.ndarray, slots: Sequence[int], template: np.ndarray) -> np.ndarray:
        """Return the values in `slots` of `indices`, with the dtype of `template` if that is object or bool."""
        dtype = template.dtype if template.dtype.kind in "Ob" else int
        values = (indices + self._lower_bounds)[:, slots].astype(dtype)
        for column in np.flatnonzero(~self.is_integer[slots]).tolist():
            domain: Any = self.domains[self._names[slots[column]]]
            for row, value_index in enumerate(indices[:, slots[column]]):
                values[row, column] = domain[value_index]
        return values

    def _encode_integers(self, values: np.ndarray, slots: np.ndarray) -> np.ndarray:
        if not self._has_declared_types and (values % 1).any():
            row, column = np.argwhere(values % 1)[0]
            raise InputError(
                f"Variable {self._names[slots[column]]!r} must be an integer, got {values[row, column]}. "
                "If the variables are integers, set vtype=int."
            )
        return (values.round() - self._lower_bounds[slots]).clip(0, self.domain_sizes[slots] - 1)

    def _list_feature_domains(self) -> list[tuple[Hashable, ...]]:
        """List the domains as the encoders take them: numeric ones are ordinal, and all others are categorical."""
        domains = []
        for domain in self.domains.values():
            values = domain or [0]
            is_ordinal = all(isinstance(value, Real) for value in values)
            domains.append(tuple(values if is_ordinal else map(str, range(len(values)))))
        return domains
