"""Construction of an ONNX graph, node by node, with symbolic shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, ValueInfoProto

OPSET_VERSION = 18  # the oldest that torch's exporter writes
_IR_VERSION = 10

type Shape = tuple[int | str, ...]  # a string is the symbol of a size that is known only at run time


@dataclass(frozen=True)
class Value:
    """A float32 tensor of a graph that depends on the graph's inputs."""

    name: str
    shape: Shape


type Operand = Value | Tensor | np.ndarray | float | str  # a string is the name of a node's output


class GraphBuilder:
    """A graph under construction. `weights` gives the names of the initializers that are a module's own tensors."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weight_names = {id(weight): name for name, weight in reversed(list(weights.items()))}
        self._nodes: list[NodeProto] = []
        self._values: list[Value] = []
        self._initializers: dict[str, np.ndarray] = {}
        self._symbol_count = 0
        self._symbol_aliases: dict[str, str] = {}

    def create_symbol(self) -> str:
        self._symbol_count += 1
        return f"size_{self._symbol_count}"

    def unify_symbols(self, first: str, second: str) -> None:
        """Record that the sizes `first` and `second` are equal. ONNX Runtime fuses more nodes where it knows that."""
        first, second = self._resolve_symbol(first), self._resolve_symbol(second)
        if first != second:
            self._symbol_aliases[second] = first

    def add_node(self, operator: str, inputs: Sequence[Operand], output_count: int = 1, **attributes: Any) -> list[str]:
        """Append a node of `operator`, and return the names of its outputs."""
        from onnx import helper

        node_name = f"{operator}_{len(self._nodes)}"
        output_names = [f"{node_name}_output_{index}" for index in range(output_count)]
        input_names = [self._get_operand_name(operand) for operand in inputs]
        self._nodes.append(helper.make_node(operator, input_names, output_names, node_name, **attributes))
        return output_names

    def declare_value(self, name: str, shape: Sequence[int | str]) -> Value:
        """Return the output `name` of a node as a float32 tensor of `shape`."""
        self._values.append(Value(name, tuple(shape)))
        return self._values[-1]

    def add_value(
        self, operator: str, inputs: Sequence[Operand], shape: Sequence[int | str], **attributes: Any
    ) -> Value:
        """Append a node of `operator` with one float32 output of `shape`, and return that."""
        (name,) = self.add_node(operator, inputs, **attributes)
        return self.declare_value(name, shape)

    def build_model(self, inputs: Sequence[Value], output: Value, output_name: str) -> ModelProto:
        """Return the model that computes `output` from `inputs`, without the nodes that `output` does not need."""
        from onnx import helper, numpy_helper

        used_names = {output.name}
        nodes = []
        for node in reversed(self._nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                node.output[:] = [output_name if name == output.name else name for name in node.output]
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "network",
            [self._make_value_info(value) for value in inputs],
            [self._make_value_info(Value(output_name, output.shape))],
            [numpy_helper.from_array(array, name) for name, array in self._initializers.items() if name in used_names],
            value_info=[
                self._make_value_info(value) for value in self._values if value.name in used_names and value != output
            ],
        )
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="sr-moo")

    def _resolve_symbol(self, symbol: str) -> str:
        return self._resolve_symbol(self._symbol_aliases[symbol]) if symbol in self._symbol_aliases else symbol

    def _make_value_info(self, value: Value) -> ValueInfoProto:
        from onnx import TensorProto, helper

        shape = [self._resolve_symbol(size) if isinstance(size, str) else size for size in value.shape]
        return helper.make_tensor_value_info(value.name, TensorProto.FLOAT, shape)

    def _get_operand_name(self, operand: Operand) -> str:
        """Return the name of `operand`, after adding it as an initializer if it is a constant."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            return operand.name
        name = self._weight_names.get(id(operand), f"constant_{len(self._initializers)}")
        if isinstance(operand, Tensor):
            self._initializers[name] = operand.numpy(force=True).astype(np.float32)
        else:
            self._initializers[name] = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        return name
