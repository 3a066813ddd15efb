"""Parallel evaluation on local processes or a Dask cluster, with retries."""
