"""The public functions: one short function for each command."""
