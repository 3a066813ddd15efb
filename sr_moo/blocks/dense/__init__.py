"""The ESRN paper's residual dense blocks."""
