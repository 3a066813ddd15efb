"""Decoding, color conversion and encoding of videos with PyAV, which is an optional dependency."""
