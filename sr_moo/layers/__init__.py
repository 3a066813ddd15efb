"""Torch layers that several block families share."""
