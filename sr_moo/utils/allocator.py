"""Tuning of glibc's malloc. It affects the entire process, so it is only for the CLI and for worker processes."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def retain_freed_memory() -> None:
    """Stop glibc from releasing each step's activations to the kernel, which causes page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def get_huge_page_environment() -> dict[str, str]:
    """Return the environment variables that give a new process transparent huge pages, and so fewer page faults."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}
