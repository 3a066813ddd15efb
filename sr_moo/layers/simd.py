"""Just-in-time (JIT) compilation of float32 SIMD kernels with llvmlite, which needs no C++ compiler.

A kernel is a Python function that is traced once. Arithmetic on its `Value` arguments emits LLVM instructions,
`Tracer.loop` emits a loop, and a plain Python loop is unrolled.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from llvmlite import binding, ir

LANE_COUNT = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)

_INTEGER, _FLOAT, _POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
_LANE_INDEX = ir.IntType(32)
_MAX_EXPONENT = 60.0  # keeps sigmoids and their products clear of denormal numbers
# Adding this rounds to an integer, and leaves that integer plus the exponent bias in the low bits of the mantissa.
_ROUNDING_OFFSET, _MANTISSA_BITS = 1.5 * 2**23 + 127, 23
_EXP2_COEFFICIENTS = [math.log(2) ** power / math.factorial(power) for power in range(7)]  # the Taylor series

type Operand = Value | float


class Value:
    """A traced 64-bit integer or vector of floats. A Python number is broadcast to the other operand's type."""

    def __init__(self, tracer: Tracer, ir_value: Any) -> None:
        self.tracer, self.ir_value = tracer, ir_value

    def _apply(self, operation: str, other: Operand) -> Value:
        builder, operands = self.tracer.builder, (self.ir_value, _convert_operand(other, self.ir_value.type))
        if self.ir_value.type == _INTEGER:
            return Value(self.tracer, getattr(builder, operation)(*operands))
        return Value(self.tracer, getattr(builder, f"f{operation}")(*operands, flags=["contract"]))

    def __add__(self, other: Operand) -> Value:
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def clamp(self, *, lower: Operand | None = None, upper: Operand | None = None) -> Value:
        """Return this value limited to `lower` and `upper`. NaN propagates."""
        builder, result = self.tracer.builder, self.ir_value
        compare = builder.icmp_signed if result.type == _INTEGER else builder.fcmp_ordered
        for comparison, bound in ((">", lower), ("<", upper)):
            if bound is not None:
                ir_bound = _convert_operand(bound, result.type)
                result = builder.select(compare(comparison, ir_bound, result), ir_bound, result)
        return Value(self.tracer, result)

    def reciprocal(self) -> Value:
        return self.tracer.broadcast(1.0)._apply("div", self)

    def sqrt(self) -> Value:
        return Value(self.tracer, self.tracer.call(f"llvm.sqrt.v{self.tracer.lane_count}f32", self.ir_value))

    def exp2(self) -> Value:
        """Return 2 to the power of this vector, which is first clamped to plus or minus `_MAX_EXPONENT`."""
        tracer, exponent = self.tracer, self.clamp(lower=-_MAX_EXPONENT, upper=_MAX_EXPONENT)
        rounded = exponent + _ROUNDING_OFFSET
        fraction = exponent - (rounded - _ROUNDING_OFFSET)
        polynomial = tracer.broadcast(_EXP2_COEFFICIENTS[-1])
        for coefficient in reversed(_EXP2_COEFFICIENTS[:-1]):
            polynomial = polynomial * fraction + coefficient
        bits = tracer.builder.bitcast(rounded.ir_value, ir.VectorType(_LANE_INDEX, tracer.lane_count))
        power_bits = tracer.builder.shl(bits, bits.type(_MANTISSA_BITS))
        return polynomial * Value(tracer, tracer.builder.bitcast(power_bits, tracer.vector_type))


def _convert_operand(operand: Operand, ir_type: Any) -> Any:
    return operand.ir_value if isinstance(operand, Value) else ir_type(operand)


class Pointer:
    """A traced address of floats. `pointer[index]` is the vector that starts at the float `index`."""

    def __init__(self, tracer: Tracer, ir_value: Any) -> None:
        self.tracer, self.ir_value = tracer, ir_value

    def __add__(self, offset: Operand) -> Pointer:
        indices = [_convert_operand(offset, _INTEGER)]
        return Pointer(self.tracer, self.tracer.builder.gep(self.ir_value, indices, source_etype=_FLOAT))

    def __getitem__(self, index: Operand) -> Value:
        tracer = self.tracer
        return Value(tracer, tracer.builder.load((self + index).ir_value, align=4, typ=tracer.vector_type))

    def __setitem__(self, index: Operand, vector: Value) -> None:
        self.tracer.builder.store(vector.ir_value, (self + index).ir_value, align=4)

    def broadcast(self, index: Operand) -> Value:
        """Return a vector with the float at `index` in every lane."""
        return self.tracer.splat(self.tracer.builder.load((self + index).ir_value, typ=_FLOAT))

    def store_sum(self, index: Operand, vector: Value) -> None:
        """Store the sum of the lanes of `vector` as the float at `index`."""
        name = f"llvm.vector.reduce.fadd.v{self.tracer.lane_count}f32"
        total = self.tracer.call(name, _FLOAT(0), vector.ir_value, fastmath=["reassoc"])
        self.tracer.builder.store(total, (self + index).ir_value)


class Accumulator:
    """A vector that a traced loop adds to. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._tracer, builder = initial.tracer, initial.tracer.builder
        with builder.goto_entry_block():
            self._address = builder.alloca(initial.ir_value.type)
        builder.store(initial.ir_value, self._address)

    @property
    def value(self) -> Value:
        return Value(self._tracer, self._tracer.builder.load(self._address, typ=self._tracer.vector_type))

    def add(self, vector: Value) -> None:
        self._tracer.builder.store((self.value + vector).ir_value, self._address)


class Tracer:
    """The control flow and the constants of the kernel `function`, whose vectors have `lane_count` floats."""

    def __init__(self, function: ir.Function, lane_count: int) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.lane_count, self.vector_type = lane_count, ir.VectorType(_FLOAT, lane_count)

    def broadcast(self, number: Operand) -> Value:
        """Return a vector with `number`, a Python number or a traced integer, in every lane."""
        if isinstance(number, Value):
            return self.splat(self.builder.sitofp(number.ir_value, _FLOAT))
        return Value(self, self.vector_type(number))

    def splat(self, ir_float: Any) -> Value:
        vector = self.builder.insert_element(self.vector_type(0.0), ir_float, _LANE_INDEX(0))
        lane_indices = ir.VectorType(_LANE_INDEX, self.lane_count)(0)
        return Value(self, self.builder.shuffle_vector(vector, vector, lane_indices))

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Call the LLVM intrinsic `name`, which returns the type of its first argument."""
        module, function_type = self.builder.module, ir.FunctionType(arguments[0].type, [a.type for a in arguments])
        return self.builder.call(
            module.globals.get(name) or ir.Function(module, function_type, name), arguments, **options
        )

    @contextmanager
    def loop(self, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Emit the `with` statement's body as a loop over `range(0, stop, step)`, and yield its index."""
        builder, entry = self.builder, self.builder.block
        header, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(header)
        builder.position_at_end(header)
        index = builder.phi(_INTEGER)
        index.add_incoming(_INTEGER(0), entry)
        builder.cbranch(builder.icmp_signed("<", index, _convert_operand(stop, _INTEGER)), body, end)
        builder.position_at_end(body)
        yield Value(self, index)
        index.add_incoming(builder.add(index, _INTEGER(step), flags=["nsw"]), builder.block)
        builder.branch(header)
        builder.position_at_end(end)

    def if_positive(self, integer: Value) -> AbstractContextManager[object]:
        """Emit the `with` statement's body under the condition `integer > 0`."""
        return self.builder.if_then(self.builder.icmp_signed(">", integer.ir_value, _INTEGER(0)))


class Kernel:
    """The machine code of `emit`, whose arguments are instances of `classes`: `Pointer`, or `Value` for an integer.

    Call it with integers: an address for each `Pointer`. It releases the GIL, and checks no bounds.
    """

    def __init__(self, emit: Callable[..., None], classes: Sequence[type], lane_count: int) -> None:
        module = ir.Module()
        argument_types = [_POINTER if cls is Pointer else _INTEGER for cls in classes]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), "kernel")
        tracer = Tracer(function, lane_count)
        emit(*(cls(tracer, argument) for cls, argument in zip(classes, function.args, strict=True)))
        tracer.builder.ret_void()
        self._engine = _compile_module(module)  # owns the machine code
        c_types = [ctypes.c_void_p if cls is Pointer else ctypes.c_int64 for cls in classes]
        self._function = ctypes.CFUNCTYPE(None, *c_types)(self._engine.get_function_address("kernel"))

    def __call__(self, *arguments: int) -> None:
        self._function(*arguments)


def _compile_module(module: ir.Module) -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
    )
    parsed = binding.parse_assembly(str(module))
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine
