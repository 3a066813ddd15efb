"""The registry of training losses, by name."""

import logging

from sr_moo.data.response_digest import CUSTOM_PREFIX
from sr_moo.evaluation.objectives import PSNR, Objective
from sr_moo.training.losses.adversarial import AdversarialLoss
from sr_moo.training.losses.base import Loss
from sr_moo.training.losses.custom import CustomLoss, ModuleLoss
from sr_moo.training.losses.fourier import FourierLoss
from sr_moo.training.losses.reconstruction import L1Loss, LocalLumaLoss, LumaLoss
from sr_moo.training.losses.ssim import SSIMLoss
from sr_moo.utils.errors import InputError, format_suggestion

log = logging.getLogger(__name__)

_LOSS_CLASSES: tuple[type[Loss], ...] = (L1Loss, LumaLoss, LocalLumaLoss, FourierLoss, SSIMLoss, AdversarialLoss)
LOSSES = {loss_class.name: loss_class for loss_class in _LOSS_CLASSES}


def get_loss_class(name: str | CustomLoss) -> type[Loss]:
    """Return the loss class that is registered as `name`, or that runs a `CustomLoss`. Else raise `InputError`."""
    if isinstance(name, CustomLoss):
        return ModuleLoss
    if not isinstance(name, str) or name not in LOSSES:
        raise InputError(f"Unknown loss {name!r}. {format_suggestion(str(name), list_loss_names(is_generative=False))}")
    return LOSSES[name]


def list_loss_names(is_generative: bool) -> list[str]:
    """List the losses for a network with noise inputs if `is_generative`, and for any other network if not."""
    return [name for name, loss_class in LOSSES.items() if loss_class.is_generative == is_generative]


def select_search_loss(objective: Objective) -> str | None:
    """Return the name of the first loss whose metric is `objective`, or None for PSNR, where the recipe decides."""
    if objective == PSNR:
        return None
    return next((name for name, loss_class in LOSSES.items() if loss_class.metric == objective), None)


def select_retraining_loss(search_loss: str | CustomLoss | None) -> str | CustomLoss | None:
    """Return `search_loss` if a full training keeps it, as it is custom or its metric is not PSNR, or else None."""
    if isinstance(search_loss, CustomLoss):
        return search_loss
    if search_loss is not None and search_loss.startswith(CUSTOM_PREFIX):
        log.warning("The search used a custom loss, which runs do not store. It applies only if passed again as loss=.")
    if search_loss in LOSSES and LOSSES[search_loss].metric != PSNR:
        return search_loss
    return None
