"""Training losses. A new one subclasses `base.Loss` or `base.ReconstructionLoss`, and is listed in `registry`."""
