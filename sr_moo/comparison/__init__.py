"""Paired-seed experiments that compare search methods, and their statistics."""
