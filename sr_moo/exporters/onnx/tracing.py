"""A symbolic tracer, which writes the ONNX graph of a module by calling it on proxies of its inputs.

It takes milliseconds, where `torch.export` takes seconds to import and more to run. It supports the operators of the
built-in networks and a few common others. Anything else raises an exception, and needs torch's exporter.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from sr_moo.exporters.onnx.graph_builder import GraphBuilder, Value
from sr_moo.exporters.onnx.operator_translations import TRANSLATIONS, VIEW_TRANSLATIONS, DynamicSize

if TYPE_CHECKING:
    from onnx import ModelProto


class _ProxyTensor:
    """A stand-in for the float32 tensor `value`, which adds each torch call on it to `graph`."""

    dtype = torch.float32
    device = torch.device("cpu")

    def __init__(self, graph: GraphBuilder, value: Value, is_aliased: bool = False) -> None:
        self.graph = graph
        self.value = value
        self.is_aliased = is_aliased

    @property
    def shape(self) -> tuple[int | DynamicSize, ...]:
        sizes = enumerate(self.value.shape)
        return tuple(size if isinstance(size, int) else DynamicSize(self.value, axis) for axis, size in sizes)

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    def to(self, dtype: torch.dtype) -> _ProxyTensor:
        if dtype != self.dtype:
            raise NotImplementedError(f"a conversion to {dtype}")
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _trace_call(function.__name__, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.removesuffix("_") not in TRANSLATIONS | VIEW_TRANSLATIONS:
            raise AttributeError(f"The tracer has no translation of '{name}'.")
        return partial(_trace_call, name, self)

    def _call_method(self, name: str, *args: Any) -> Any:
        return _trace_call(name, self, *args)

    def _call_reflected(self, name: str, other: Any) -> Any:
        return _trace_call(name, other, self)

    def _reject_value_access(self, *args: Any) -> Any:
        raise NotImplementedError("control flow that depends on a tensor's values")

    __add__ = partialmethod(_call_method, "add")
    __sub__ = partialmethod(_call_method, "sub")
    __mul__ = partialmethod(_call_method, "mul")
    __truediv__ = partialmethod(_call_method, "div")
    __iadd__ = partialmethod(_call_method, "add_")
    __isub__ = partialmethod(_call_method, "sub_")
    __imul__ = partialmethod(_call_method, "mul_")
    __itruediv__ = partialmethod(_call_method, "div_")
    __radd__ = partialmethod(_call_reflected, "add")
    __rsub__ = partialmethod(_call_reflected, "sub")
    __rmul__ = partialmethod(_call_reflected, "mul")
    __rtruediv__ = partialmethod(_call_reflected, "div")
    __neg__ = partialmethod(_call_method, "neg")
    __getitem__ = partialmethod(_call_method, "getitem")
    __bool__ = __eq__ = _reject_value_access


def _unwrap_proxies(argument: Any, proxies: list[_ProxyTensor]) -> Any:
    """Return `argument` with each proxy replaced by its value, and append those proxies to `proxies`."""
    if isinstance(argument, _ProxyTensor):
        proxies.append(argument)
        return argument.value
    if isinstance(argument, list | tuple):
        return tuple(_unwrap_proxies(element, proxies) for element in argument)
    return argument


def _trace_call(function_name: str, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    """Translate a call of the torch function `function_name`, and return proxies of its results."""
    name = function_name.strip("_")
    is_in_place = inplace or function_name == f"{name}_"
    is_view = name in VIEW_TRANSLATIONS
    if not is_view and name not in TRANSLATIONS:
        raise NotImplementedError(f"the function '{function_name}'")
    proxies: list[_ProxyTensor] = []
    values = _unwrap_proxies(args, proxies)
    keywords = {key: _unwrap_proxies(argument, proxies) for key, argument in kwargs.items()}
    graph = proxies[0].graph
    result = (VIEW_TRANSLATIONS if is_view else TRANSLATIONS)[name](graph, *values, **keywords)
    if is_in_place:
        if args[0] is not proxies[0] or args[0].is_aliased:
            raise NotImplementedError("an in-place write to a constant, or to memory that a view shares")
        args[0].value = result
        return args[0]
    if is_view and args[0] is proxies[0]:
        args[0].is_aliased = True
    if isinstance(result, tuple):
        return tuple(_ProxyTensor(graph, value, is_view) for value in result)
    return _ProxyTensor(graph, result, is_view)


@torch.no_grad()
def trace_module(module: nn.Module, input_channels: Mapping[str, int], output_name: str) -> ModelProto:
    """Return the graph of `module`, whose inputs have `input_channels` by name and any batch, height and width."""
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    graph = GraphBuilder(weights)
    inputs = [Value(name, ("batch", channels, "height", "width")) for name, channels in input_channels.items()]
    # This makes `torch.compiler.is_exporting()` true, as torch.export does. torch has no public way to set it.
    with torch.compiler._session_flags(torch.compiler._IS_EXPORTING):
        output = module(*(_ProxyTensor(graph, value) for value in inputs))
    return graph.build_model(inputs, output.value, output_name)
