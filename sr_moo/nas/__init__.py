"""The stages of a neural architecture search."""
