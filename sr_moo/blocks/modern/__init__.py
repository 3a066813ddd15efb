"""Blocks from later efficient super-resolution networks."""
