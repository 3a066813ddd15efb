"""The gene columns of a run's tables, which are decoded from the architecture text when a run is read."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pandas as pd

from sr_moo.blocks.registry import get_built_in_types
from sr_moo.blocks.rules import BlockKind, get_type_name
from sr_moo.runs.run_store import TRAILING_COLUMNS
from sr_moo.space.architecture import OPTION_TYPES, Architecture
from sr_moo.space.search_space import Variant

_COLLISION_SUFFIX = "_gene"


def get_searched_options(settings: Mapping[str, Any]) -> list[str]:
    """Return the options, such as "width", that have several values in the space of a run's `settings`."""
    return [option for option in Variant._fields if isinstance(settings.get(f"space {option}"), list)]


def get_hyperparameters(block_config: BlockKind) -> dict[str, int]:
    """Return the hyperparameters of `block_config` by name. A custom block counts as one layer."""
    type_name = get_type_name(block_config)
    family = get_built_in_types().get(type_name)
    if family is None:
        return {"layers": 1, "out": block_config.out}
    names = [name for name in family.hyperparameter_names if family.has_hyperparameter(type_name, name)]
    return {"layers": 1} | {name: getattr(block_config, name) for name in names}


@lru_cache(maxsize=2**14)
def _decode_genes(architecture_text: str) -> dict[str, Any]:
    """Return the value of each gene and total of `architecture_text`, by column."""
    architecture = Architecture.outline(architecture_text)
    genes = {option: getattr(architecture, option) for option in Variant._fields}
    weighted_sums: Counter[str] = Counter()
    layer_counts: Counter[str] = Counter()
    for position, block_config in enumerate(architecture.blocks, start=1):
        genes[f"block_{position}"] = block_config.name
        hyperparameters = get_hyperparameters(block_config)
        for name, value in hyperparameters.items():
            weighted_sums[name] += value * hyperparameters["layers"]
            layer_counts[name] += hyperparameters["layers"]
    genes["depth"] = len(architecture.blocks)
    genes["layers"] = layer_counts.pop("layers")
    genes |= {f"mean_{name}": weighted_sums[name] / layer_count for name, layer_count in layer_counts.items()}
    return genes | Counter(f"{get_type_name(block_config)}_blocks" for block_config in architecture.blocks)


def _get_column_dtypes(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the dtype of each gene column. They depend only on the space in `settings`, not on the networks."""
    type_names = list(dict.fromkeys(name.partition("_")[0] for name in settings["space kinds"]))
    dtypes = {option: "str" if OPTION_TYPES[option] is str else "int64" for option in get_searched_options(settings)}
    dtypes |= {"depth": "int64", "layers": "int64"}
    if len(type_names) > 1:
        dtypes |= {f"{type_name}_blocks": "int64" for type_name in type_names}
    for type_name, family in get_built_in_types().items():
        for name in family.hyperparameter_names:
            if type_name in type_names and family.has_hyperparameter(type_name, name):
                dtypes[f"mean_{name}"] = "float64"
    dtypes.pop("mean_layers", None)
    if settings.get("space same_width"):
        dtypes.pop("mean_out", None)
    return dtypes | {f"block_{position}": "str" for position in range(1, settings["space slots"] + 1)}


def add_gene_columns(networks: pd.DataFrame, settings: Mapping[str, Any]) -> pd.DataFrame:
    """Return `networks`, rows of `RunStore.read_history`, followed by the gene columns of the space in `settings`.

    A gene with the name of a user's metric gets the suffix "_gene".
    """
    dtypes = _get_column_dtypes(settings)
    rows = list(map(_decode_genes, networks["architecture"]))
    genes = pd.DataFrame(rows, index=networks.index, columns=list(dtypes))
    absent_type_counts = {column: 0 for column in dtypes if column.endswith("_blocks")}
    return networks.join(genes.fillna(absent_type_counts).astype(dtypes), suffixes=("", _COLLISION_SUFFIX))


def get_gene_columns(history: pd.DataFrame) -> list[str]:
    """Return the columns that `add_gene_columns` appended to `history`."""
    columns = list(history.columns)
    return columns[columns.index(TRAILING_COLUMNS[-1]) + 1 :]
