"""Export formats: the `Exporter` protocol in base.py, and the exporter of each file suffix in registry.py."""
