"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import torch
from torch import Tensor

_INITIAL_FACTOR, _MAX_FACTOR = 2.0**12, 2.0**24
_GROWTH_PER_STEP = 2 ** (1 / 200)


class LossScaler:
    """A loss scale `factor` that grows slowly and halves on overflow. Unlike `GradScaler`, it works in a CUDA graph."""

    def __init__(self, device: torch.device) -> None:
        self.factor = torch.tensor(_INITIAL_FACTOR, device=device)

    def unscale_and_update(self, gradient: Tensor) -> Tensor:
        """Return `gradient / factor`, or zeros after an overflow, and update `factor`.

        With `factor <= 1`, non-finite values are a divergence and not an overflow, so they are propagated.
        """
        has_overflowed = ~gradient.isfinite().all() & (self.factor > 1)
        gradient = (gradient / self.factor).masked_fill_(has_overflowed, 0)
        next_factor = torch.where(has_overflowed, self.factor / 2, self.factor * _GROWTH_PER_STEP)
        self.factor.copy_(next_factor.clamp_(max=_MAX_FACTOR))
        return gradient
