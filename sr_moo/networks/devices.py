"""Device selection, precision and thread settings, and out-of-memory errors."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

import torch
from torch.backends import cuda, cudnn, mkldnn

from sr_moo.utils.errors import InputError, RunError
from sr_moo.utils.validation import validate_integer

log = logging.getLogger(__name__)

# Parents come first: a backend inherits `fp32_precision` from its parent until it is set explicitly.
_PRECISION_BACKENDS = torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.conv, mkldnn.matmul  # type: ignore[attr-defined]


def parse_device_names(text: str) -> list[str]:
    """Parse `text` as `auto`, `cpu`, `cuda` or a list like `cuda:0,cuda:1`, without checking availability."""
    names = [name.strip() for name in str(text).lower().split(",")]
    if "mps" in names:
        raise InputError("sr-moo does not run on Apple's GPUs. On a Mac, use auto or cpu.")
    if names not in (["cpu"], ["auto"]) and not all(re.fullmatch(r"cuda(:\d+)?", name) for name in names):
        raise InputError(f"'{text}' is not a device. Use auto, cpu, cuda or a list like cuda:0,cuda:1.")
    return names


def _get_unavailable_reason(index: int) -> str | None:
    """Return why this build of torch cannot use the GPU at `index`, or None if it can."""
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError as error:  # such as a driver that is too old
        return str(error).strip()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm
        return None
    for code_type, target_major, target_minor in targets:
        # A binary ("sm") runs on later GPUs of the same major version, and PTX ("compute") on any later GPU.
        is_compatible_major = code_type == "compute" or int(target_major) == major
        if is_compatible_major and (int(target_major), int(target_minor)) <= (major, minor):
            return None
    return f"This build of torch has no kernels for compute capability {major}.{minor}."


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def resolve_devices(text: str) -> list[str]:
    """Return the available devices that `text` selects. `cuda` is all usable GPUs; `auto` falls back to the CPU."""
    names = parse_device_names(text)
    if names == ["cpu"]:
        return names
    reason_by_gpu = {f"cuda:{index}": _get_unavailable_reason(index) for index in range(torch.cuda.device_count())}
    gpus = [gpu for gpu, reason in reason_by_gpu.items() if reason is None]
    reasons = "".join(f" {gpu} cannot be used: {reason}" for gpu, reason in reason_by_gpu.items() if reason)
    if names != ["auto"] and not (gpus and set(names) <= {"cuda", *gpus}):
        raise InputError(f"Device '{text}' is not available. Torch can use: {', '.join([*gpus, 'cpu'])}.{reasons}")
    if "auto" not in names and "cuda" not in names:
        return list(dict.fromkeys(names))
    devices = gpus or ["cpu"]
    if reasons:
        _warn_once(f"Using {', '.join(devices)}.{reasons}")
    return devices


def resolve_device(text: str) -> torch.device:
    """Return the first device that `text` selects."""
    return torch.device(resolve_devices(text)[0])


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current GPU, which CUDA graphs and pinned memory use regardless of the tensors' device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def get_native_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype for mixed precision that `device` supports in hardware. Emulation is slower than float32."""
    if device.type != "cuda":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return torch.bfloat16
    return torch.float16 if major == 7 else None


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device` asynchronously through pinned memory, unless it is on that type of device already."""
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@contextmanager
def use_cpu_threads(thread_count: int | None) -> Iterator[None]:
    """Use `thread_count` intra-op threads in this context. None keeps the current number."""
    if thread_count is not None:
        validate_integer("threads", thread_count, minimum=1)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def _override_flags(overrides: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Apply each (backend, name, value) temporarily. `cudnn.flags()` fails once a program has set a precision."""
    with ExitStack() as stack:
        for backend, name, value in overrides:
            previous_value = getattr(backend, name)
            if previous_value != value:  # a redundant write would stop it inheriting from its parent
                stack.callback(setattr, backend, name, previous_value)
                setattr(backend, name, value)
        yield


def _use_fp32_precision(precision: str) -> AbstractContextManager[None]:
    return _override_flags((backend, "fp32_precision", precision) for backend in _PRECISION_BACKENDS)


def use_ieee_float32() -> AbstractContextManager[None]:
    """Disable TF32, to which cuDNN rounds convolutions by default."""
    return _use_fp32_precision("ieee")


@contextmanager
def use_deterministic_inference() -> Iterator[None]:
    """Disable gradients and TF32, and select deterministic cuDNN algorithms."""
    cudnn_flags = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    with torch.no_grad(), use_ieee_float32(), _override_flags(cudnn_flags):
        yield


@contextmanager
def use_export_precision() -> Iterator[None]:
    """Make the precisions consistent with `cudnn.allow_tf32`, which torch.export reads and which otherwise raises."""
    with _use_fp32_precision("tf32"):
        try:
            allows_tf32 = cudnn.allow_tf32
        except RuntimeError:
            allows_tf32 = False
    with _use_fp32_precision("tf32" if allows_tf32 else "ieee"):
        yield


class OutOfMemoryError(RunError):
    """A failed allocation on the host or the GPU."""


class OutOfMemoryHandler(AbstractContextManager[None]):
    """A context that converts each of torch's out-of-memory (OOM) errors to an `OutOfMemoryError` with `hint`.

    A generator-based context would form a reference cycle with the error, and retain the failed training's tensors.
    """

    # The CPU allocator and CUDA's libraries raise a plain RuntimeError.
    _MESSAGES = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc", "ALLOC_FAILED")

    def __init__(self, hint: str) -> None:
        self._hint = hint

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OutOfMemoryError):
            return
        has_oom_message = isinstance(error, RuntimeError) and any(text in str(error) for text in self._MESSAGES)
        if has_oom_message or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise OutOfMemoryError(f"Memory ran out. {self._hint} ({error})") from error
