"""The block families and their registry.

A built-in family is a package with `config.py`, which imports no torch and declares a `BlockFamily`, and `module.py`.
It is registered by one line in `registry.py`.
"""
