"""fvcore's FLOP counter, imported with a stub for `torch.jit.script`, which torch has removed."""

from unittest.mock import patch

import torch

# fvcore scripts two losses at import time. The counter uses neither.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from fvcore.nn import FlopCountAnalysis

__all__ = ["FlopCountAnalysis"]
