"""File I/O, units, validation, errors and progress reporting."""
