"""CUDA graph capture and replay of a training step, verified against the eager step."""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from sr_moo.networks.devices import OutOfMemoryError, OutOfMemoryHandler
from sr_moo.training.recipes import OUT_OF_MEMORY_HINT
from sr_moo.training.streams import CAPTURE_LOCK, acquire_stream

log = logging.getLogger(__name__)

_WARM_UP_CALLS, _VERIFIED_CALLS = 2, 2
# Relative to the norm of one step's update. A GPU accumulates gradients in a nondeterministic order.
_RELATIVE_TOLERANCE = 0.1


def is_cuda_graph_supported(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Capture the kernels that `function` launches on `device`, without running them. Return the replay function."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    # Graphs that run concurrently must be captured on separate streams, or they share one cuBLAS workspace.
    stream_context = acquire_stream(device) if stream == torch.cuda.default_stream(device) else nullcontext(stream)
    with (
        CAPTURE_LOCK,
        stream_context as capture_stream,
        torch.cuda.stream(stream),  # torch does not restore the current stream after a failed capture
        torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"),
    ):
        function()
    return graph.replay


class GraphedStep:
    """A CUDA graph of a step that reads its inputs and updates `state` in place.

    The first calls warm up, capture the graph, and verify it. If either of the latter fails, the step stays eager.
    """

    def __init__(self, state: list[Tensor]) -> None:
        self._state = state
        self._call_count = 0
        self._static_inputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None

    @property
    def is_verified(self) -> bool:
        return self._replay is not None and self._call_count >= _WARM_UP_CALLS + _VERIFIED_CALLS

    def __call__(self, step: Callable[..., object], *inputs: Tensor) -> None:
        if self.is_verified:
            self._replay_graph(inputs)
        elif self._replay is not None:
            self._verify_graph(step, inputs)
        else:
            step(*inputs)
        self._call_count += 1
        if self._call_count == _WARM_UP_CALLS:
            self._capture_step(step, inputs)

    def _capture_step(self, step: Callable[..., object], inputs: tuple[Tensor, ...]) -> None:
        self._static_inputs = [tensor.clone() for tensor in inputs]
        try:
            with OutOfMemoryHandler(OUT_OF_MEMORY_HINT):
                self._replay = capture_graph(lambda: step(*self._static_inputs), inputs[0].device)
        except OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._static_inputs = []
            # As a string: a log handler that retained the error would retain the step's tensors in its traceback.
            log.warning("This training cannot use a CUDA graph, and will be slower: %s", str(error))

    def _replay_graph(self, inputs: tuple[Tensor, ...]) -> None:
        assert self._replay is not None
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._replay()

    def _verify_graph(self, step: Callable[..., object], inputs: tuple[Tensor, ...]) -> None:
        """Run the graph and the eager `step` on new `inputs`, and compare them. The eager result stays in `state`."""
        initial_state = [tensor.clone() for tensor in self._state]
        self._replay_graph(inputs)
        replayed_state = [tensor.clone() for tensor in self._state]
        torch._foreach_copy_(self._state, initial_state)
        step(*inputs)
        for initial, replayed, eager in zip(initial_state, replayed_state, self._state, strict=True):
            tolerance = _RELATIVE_TOLERANCE * initial.float().dist(eager.float())
            if not replayed.float().dist(eager.float()) <= tolerance:
                log.warning("A CUDA graph differed from the eager step. This training continues eagerly, and slower.")
                self._replay = None
                return
