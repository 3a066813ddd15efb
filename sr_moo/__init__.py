"""Search for image super-resolution networks with pymoo and PyTorch."""

import lazy_loader

__version__ = "0.3.0"
# The names in __init__.pyi load on first use, so torch, pymoo and matplotlib are imported only where needed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
