"""Gated and single-convolution blocks."""
