"""User-defined block types: their names, their definition digests, and loading them from Python files."""

import hashlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sr_moo.blocks.cost import Cost
from sr_moo.blocks.rules import BlockKind, BlockType, get_type_name
from sr_moo.blocks.verification import DEFINITION_KEY_PREFIX
from sr_moo.utils.errors import InputError
from sr_moo.utils.file_io import PathLike

# Custom block types, some of their configurations, or the Python files that define them.
Blocks = BlockType | BlockKind | PathLike | Iterable[BlockType | BlockKind | PathLike]
# A type name of two or more characters, the hyperparameter labels, and the output channels.
CUSTOM_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]+(_[A-Za-z0-9.+-]+)*_[0-9]{1,9}")


@dataclass(frozen=True)
class PlaceholderConfig:
    """A custom block whose definition is not loaded. It can be listed and plotted, but not costed or built."""

    name: str

    @property
    def out(self) -> int:
        return int(self.name.rpartition("_")[2])

    def cost(self, inputs: int, scale: int) -> Cost:
        raise build_undefined_type_error(self.name)


def build_undefined_type_error(block_name: str) -> InputError:
    """Return the error for a `block_name` whose custom type was not passed."""
    type_name = block_name.partition("_")[0]
    return InputError(
        f"The block type '{type_name}' of '{block_name}' is not built in. "
        "Give its definition: --blocks FILE.py, or blocks=[...] in Python."
    )


def compute_definition_digests(blocks: Iterable[tuple[BlockKind, int]]) -> dict[str, str]:
    """Return a digest, by settings key, of each custom type among the (block_config, in_channels) pairs `blocks`."""
    digests: dict[str, Any] = {}
    for block_config, in_channels in blocks:
        get_definition = getattr(block_config, "definition", None)
        if get_definition:
            digest = digests.setdefault(DEFINITION_KEY_PREFIX + get_type_name(block_config), hashlib.sha256())
            digest.update(get_definition(in_channels).encode())
    return {key: digest.hexdigest()[:16] for key, digest in digests.items()}


def kinds_of(blocks: Blocks | None) -> tuple[BlockKind, ...]:
    """Return the unique block configurations in `blocks`, which holds configurations, types or paths.

    A path is executed as a Python file. Only the caller can name one: a model, run or study file cannot.
    """
    if blocks is None:
        return ()
    is_collection = isinstance(blocks, Iterable) and not isinstance(blocks, str)
    sources: list[Any] = list(blocks) if is_collection else [blocks]  # type: ignore[arg-type]
    configs_by_name: dict[str, BlockKind] = {}
    for source in sources:
        for block_config in _expand_source(source):
            if configs_by_name.setdefault(block_config.name.casefold(), block_config) != block_config:
                raise InputError(f"Two different blocks are named '{block_config.name}'. Remove or rename one.")
    return tuple(configs_by_name.values())


def _expand_source(source: Any) -> Iterable[BlockKind]:
    if isinstance(source, str | os.PathLike):
        block_types = _load_block_types(Path(source).expanduser())
        return [block_config for block_type in block_types for block_config in block_type.kinds()]
    if _is_block_type(source):
        return source.kinds()
    if hasattr(source, "cost") and not isinstance(source, type):
        return [source]
    raise InputError(f"{source!r} is not a block type. Create one with sr_moo.ModuleBlocks(MyModule, out=[32]).")


def _is_block_type(value: Any) -> bool:
    return isinstance(value, BlockType) and not isinstance(value, type)


def _load_block_types(path: Path) -> list[BlockType]:
    """Execute the Python file `path`, and return the block types among its globals."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. blocks must name a Python file that defines block types.")
    try:
        with _use_import_directory(path.resolve().parent):
            namespace = runpy.run_path(str(path), run_name="sr_moo_blocks")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f" at line {line_numbers[-1]}" if line_numbers else ""
        raise InputError(f"{path} failed{location}: {type(error).__name__}: {error}") from error
    block_types = list(filter(_is_block_type, namespace.values()))
    if not block_types:
        raise InputError(f"{path} defines no block type. Add a line like MINE = sr_moo.ModuleBlocks(Mine, out=[32]).")
    return block_types


@contextmanager
def _use_import_directory(directory: Path) -> Iterator[None]:
    """Put `directory` on `sys.path`, and on exit remove the modules that were imported from it from `sys.modules`.

    They are then reloaded on the next call, and cloudpickle sends them to workers by value.
    """
    previous_modules = set(sys.modules)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        for module_name in set(sys.modules) - previous_modules:
            root_name = module_name.partition(".")[0]
            if root_name not in previous_modules and _is_imported_from(sys.modules[module_name], directory, root_name):
                del sys.modules[module_name]


def _is_imported_from(module: object, directory: Path, root_name: str) -> bool:
    module_path = Path(getattr(module, "__file__", None) or "")
    return module_path == directory / f"{root_name}.py" or module_path.is_relative_to(directory / root_name)
