"""Plots, tables and the HTML report. Each plot function takes a search's result and optional axes, and returns axes."""

import lazy_loader

# The names in __init__.pyi are imported on first use, because matplotlib is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
