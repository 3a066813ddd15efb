"""A digest of a user's function, with which a run or a cache notices that the function has changed."""

import dis
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

_CONSTANT_TYPES = (str, bytes, Number, PurePath, Enum, slice, type(None))
_ASSIGNMENT_OPERATIONS = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`, of the function that it partially applies, or of its class."""
    if isinstance(function, partial):
        return get_function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def compute_function_digest(function: Callable[..., Any]) -> str:
    """Hash the bytecode of `function`, the constants that it reads, and the functions of its module that it calls.

    Constants are strings, numbers, paths and tuples of those, in defaults, closures, globals, the arguments of a
    `partial` and the attributes of a callable object. A list, a dict or another object may be state, so only its type
    counts, except as an argument of a `partial`. Variables that the function assigns, comments, file names and line
    numbers have no effect.
    """
    return hashlib.sha256("\n".join(_describe_callable(function, set())).encode()).hexdigest()[:12]


def _describe_callable(function: Any, visited: set[FunctionType]) -> Iterator[str]:
    if isinstance(function, partial):
        yield from _describe_callable(function.func, visited)
        for argument in (*function.args, *sorted(function.keywords.items())):
            yield from _describe_argument(argument, visited)
    elif inspect.ismethod(function):
        yield from _describe_callable(function.__func__, visited)
        attributes = _omit_assigned(getattr(function.__self__, "__dict__", {}), function.__code__)
        yield from _describe_value(attributes, function.__module__, visited)
    elif isinstance(function, FunctionType):
        yield from _describe_function(function, visited)
    elif inspect.ismethod(function.__call__):
        yield from _describe_callable(function.__call__, visited)
    else:
        yield get_function_name(function)


def _describe_argument(argument: Any, visited: set[FunctionType]) -> Iterator[str]:
    if isinstance(argument, list | tuple | dict):
        for element in argument.items() if isinstance(argument, dict) else argument:
            yield from _describe_argument(element, visited)
    else:
        yield from _describe_value(argument, getattr(argument, "__module__", None), visited)


def _describe_function(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    if function in visited:
        return
    visited.add(function)
    global_names: set[str] = set()
    for code in _walk_code(function.__code__):
        global_names.update(code.co_names)
        yield f"{code.co_code.hex()} {code.co_names}"
        constants = tuple(constant for constant in code.co_consts if constant is not function.__doc__)
        yield from _describe_value(constants, None, visited)
    variables = {name: function.__globals__[name] for name in global_names & function.__globals__.keys()}
    variables |= inspect.getclosurevars(function).nonlocals
    keyword_defaults = tuple(sorted((function.__kwdefaults__ or {}).items()))
    values = function.__defaults__, keyword_defaults, _omit_assigned(variables, function.__code__)
    yield from _describe_value(values, function.__module__, visited)
    if hasattr(function, "__wrapped__"):
        yield from _describe_callable(function.__wrapped__, visited)


def _omit_assigned(variables: Mapping[str, Any], code: CodeType) -> tuple[tuple[str, Any], ...]:
    """Return the sorted items of `variables`, except those that `code` assigns, such as a call counter."""
    assigned_names = {
        instruction.argval
        for nested_code in _walk_code(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname in _ASSIGNMENT_OPERATIONS
    }
    return tuple((name, variables[name]) for name in sorted(variables.keys() - assigned_names))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _describe_value(value: Any, module_name: str | None, visited: set[FunctionType]) -> Iterator[str]:
    """Describe `value`. A function is followed only if the module `module_name` defines it."""
    if isinstance(value, _CONSTANT_TYPES):
        yield repr(value)
    elif isinstance(value, tuple):
        for element in value:
            yield from _describe_value(element, module_name, visited)
    elif isinstance(value, frozenset):
        yield from sorted(line for element in value for line in _describe_value(element, module_name, visited))
    elif isinstance(value, partial) or (isinstance(value, FunctionType) and value.__module__ == module_name):
        yield from _describe_callable(value, visited)
    elif callable(value):
        yield get_function_name(value)
    else:
        yield type(value).__name__
