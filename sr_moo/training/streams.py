"""Concurrent trainings on one GPU, each on its own CUDA stream."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

# Emptying the CUDA cache synchronizes the device, which invalidates a graph capture in another thread.
CAPTURE_LOCK = threading.Lock()
_stream_pool: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


@contextmanager
def acquire_stream(device: torch.device) -> Iterator[torch.cuda.Stream | None]:
    """Yield a stream of `device` for exclusive use, or None on a CPU.

    Streams are pooled, since cuBLAS keeps a workspace for each one.
    """
    if device.type != "cuda":
        yield None
        return
    try:
        stream = _stream_pool[device].pop()
    except IndexError:
        stream = torch.cuda.Stream(device)
    try:
        yield stream
    finally:
        _stream_pool[device].append(stream)


def run_concurrently[Result](jobs: Sequence[Generator[None, None, Result]], device: torch.device) -> list[Result]:
    """Advance `jobs` round-robin, each on its own stream of `device`, and return their results.

    Kernels of different streams overlap, unlike those of different processes.
    """
    results: dict[int, Result] = {}
    with ExitStack() as exit_stack:
        streams = [exit_stack.enter_context(acquire_stream(device)) for _ in jobs]
        try:
            while len(results) < len(jobs):
                for index, (job, stream) in enumerate(zip(jobs, streams, strict=True)):
                    if index in results:
                        continue
                    try:
                        with torch.cuda.stream(stream) if stream else nullcontext():
                            next(job)
                    except StopIteration as stop:
                        results[index] = stop.value
        finally:
            for job in jobs:
                job.close()
            if device.type == "cuda":
                with CAPTURE_LOCK:
                    torch.cuda.empty_cache()  # releases memory for the other worker on this GPU
    return [results[index] for index in range(len(jobs))]
