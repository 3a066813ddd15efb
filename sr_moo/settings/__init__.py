"""Declarations of the settings, presets and study files."""
