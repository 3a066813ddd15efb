"""Datasets: directory layouts, LR-HR pairs, the validation split, degradation and patch sampling."""
