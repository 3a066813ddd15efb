"""The `upscale` command."""

from sr_moo.api.run_models import accept_run_as_model
from sr_moo.inference import upscaling

upscale = accept_run_as_model(upscaling.upscale)
