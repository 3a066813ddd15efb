"""The registry of surrogate models. To add one, implement `Surrogate` in a module and list it in `SURROGATES`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sr_moo.space.genome import Candidate, GenomeSpace
from sr_moo.surrogate.gaussian_process import GaussianProcessSurrogate
from sr_moo.surrogate.protocol import Surrogate, SurrogateFactory
from sr_moo.surrogate.regressor import Regressor, RegressorSurrogate
from sr_moo.surrogate.variable_process import VariableGaussianProcess
from sr_moo.utils.errors import InputError, format_suggestion


def fit_gaussian_process(space: GenomeSpace, candidates: Sequence[Candidate], targets: np.ndarray) -> Surrogate:
    surrogate_class = VariableGaussianProcess if hasattr(space, "embedding") else GaussianProcessSurrogate
    return surrogate_class(space, candidates, targets)


DEFAULT_SURROGATE = "gaussian_process"
SURROGATES: dict[str, SurrogateFactory] = {
    "gaussian_process": fit_gaussian_process,
}


def resolve_surrogate(surrogate: str | Regressor) -> SurrogateFactory:
    """Return the factory of `surrogate`, which is a registered name or a regressor."""
    if isinstance(surrogate, type):
        raise InputError(f"surrogate must be an instance, got the class {surrogate.__name__}. Add parentheses.")
    if isinstance(surrogate, Regressor):
        return partial(RegressorSurrogate, surrogate)
    if not isinstance(surrogate, str) or surrogate not in SURROGATES:
        raise InputError(
            f"surrogate must be a registered name or a regressor with fit and predict methods, got {surrogate!r}. "
            f"{format_suggestion(str(surrogate), SURROGATES)}"
        )
    return SURROGATES[surrogate]
