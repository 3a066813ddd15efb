"""Cost constraints on parameters and Multi-Adds, evaluated from lookup tables."""

import moocore
import numpy as np

from sr_moo.blocks.cost import count_input_pixels
from sr_moo.space.architecture import Architecture
from sr_moo.space.genome import Candidate, Chain
from sr_moo.space.output_size import OutputSize, OutputSizeLike
from sr_moo.space.search_space import SearchSpace
from sr_moo.space.symmetry import count_unique_parameters
from sr_moo.utils.errors import InputError
from sr_moo.utils.units import format_count, parse_count

# Each metric's column name and its label in messages. Arrays of sizes have this order on their last axis.
SIZE_METRICS = {"params": "parameters", "multi_adds": "Multi-Adds", "trainable": "distinct values"}


def compute_size_metrics(architecture: Architecture, scale: int) -> dict[str, int]:
    """Return the value of each of `SIZE_METRICS` for `architecture` at `scale`."""
    cost = architecture.cost(scale)
    return dict(zip(SIZE_METRICS, (cost.params, cost.multi_adds, architecture.trainable(scale)), strict=True))


class _SizeTable:
    """A lookup table of `SIZE_METRICS` for one variant, in which a block's size depends only on its input width."""

    def __init__(self, space: SearchSpace, variant: int, scale: int) -> None:
        options = space.variants[variant]
        self._compatible_indices = np.flatnonzero(space.fits[variant])
        block_configs = {index: space.get_block_config(index, variant) for index in self._compatible_indices.tolist()}
        widths = sorted({options.width, *(block_config.out for block_config in block_configs.values())})
        fusion_width = options.width if options.frame == "full" else 0
        self._entry_width_index = widths.index(options.width)
        # (kinds,): the index into `widths` of each block's output.
        self._output_width_indices = np.zeros(len(space.kinds), int)
        # (input widths, kinds, metrics): each block's size, including its slice of the fusion convolution.
        self._block_sizes = np.zeros((len(widths), len(space.kinds), len(SIZE_METRICS)), int)
        for config_index, block_config in block_configs.items():
            self._output_width_indices[config_index] = widths.index(block_config.out)
            for width_index, in_channels in enumerate(widths):
                cost = block_config.cost(in_channels, scale)
                unique_count = count_unique_parameters(block_config, in_channels, scale, options.symmetry)
                self._block_sizes[width_index, config_index] = cost.params, cost.multi_adds, unique_count
            fusion_weight_count = block_config.out * fusion_width
            self._block_sizes[:, config_index] += (
                fusion_weight_count,
                fusion_weight_count * count_input_pixels(scale),
                fusion_weight_count // options.symmetry,
            )
        # (last block's output widths, metrics): the size outside the blocks. The minimal frame's tail has that width.
        self._frame_sizes = np.zeros((len(widths), len(SIZE_METRICS)), int)
        representative_configs = {self._output_width_indices[index]: index for index in block_configs}
        for width_index, config_index in representative_configs.items():
            network_sizes = compute_size_metrics(space.build_architecture((config_index,), variant), scale)
            block_sizes = self._block_sizes[self._entry_width_index, config_index]
            self._frame_sizes[width_index] = list(network_sizes.values()) - block_sizes

    def compute_sizes(self, chain: Chain) -> np.ndarray:
        """Return the (metrics,) sizes of the network with the blocks `chain`."""
        *input_width_indices, last_width_index = self._entry_width_index, *self._output_width_indices[list(chain)]
        return self._frame_sizes[last_width_index] + self._block_sizes[input_width_indices, list(chain)].sum(axis=0)

    def compute_sizes_after_swap(self, chain: Chain, depth: int) -> np.ndarray:
        """Return the (kinds, metrics) sizes of the network with each block configuration at `chain[depth]`."""
        input_width_index = self._output_width_indices[chain[depth - 1]] if depth else self._entry_width_index
        if depth + 1 < len(chain):
            successor_sizes = self._block_sizes[self._output_width_indices, chain[depth + 1]]
        else:
            successor_sizes = self._frame_sizes[self._output_width_indices]
        affected_sizes = self._block_sizes[input_width_index] + successor_sizes
        return self.compute_sizes(chain) - affected_sizes[chain[depth]] + affected_sizes

    def find_smallest_chains(self, block_count: int) -> list[Chain]:
        """Return the non-dominated chains of `block_count` blocks for each output width, by dynamic programming."""
        output_width_indices = self._output_width_indices[self._compatible_indices]
        chains_by_width: dict[int, list[Chain]] = {self._entry_width_index: [()]}
        for _ in range(block_count):
            chains_by_width = {
                width_index: self._extend_chains(
                    chains_by_width, self._compatible_indices[output_width_indices == width_index]
                )
                for width_index in np.unique(output_width_indices).tolist()
            }
        return [chain for chains in chains_by_width.values() for chain in chains]

    def _extend_chains(self, prefixes_by_width: dict[int, list[Chain]], config_indices: np.ndarray) -> list[Chain]:
        """Append each of `config_indices` to each prefix, and return the non-dominated results."""
        chains: list[Chain] = []
        for width_index, prefixes in prefixes_by_width.items():
            is_non_dominated = moocore.is_nondominated(self._block_sizes[width_index, config_indices])
            for config_index in config_indices[is_non_dominated].tolist():
                chains.extend((*prefix, config_index) for prefix in prefixes)
        return _select_non_dominated(chains, list(map(self.compute_sizes, chains)))


def _select_non_dominated[Item](items: list[Item], sizes: list[np.ndarray]) -> list[Item]:
    is_non_dominated = moocore.is_nondominated(np.array(sizes))
    return [items[index] for index in np.flatnonzero(is_non_dominated)]


class Budget:
    """Strict upper limits on parameters, Multi-Adds and unique parameters in `space`. Infeasible limits are rejected.

    A network is a `chain` of indices into the space's `kinds`, and the index `variant` into its `variants`.
    Multi-Adds are for one output of `output_size`, by default 1280x720.
    """

    def __init__(
        self,
        space: SearchSpace,
        scale: int,
        max_params: float | str | None = None,
        max_multi_adds: float | str | None = None,
        max_trainable: float | str | None = None,
        *,
        output_size: OutputSizeLike = None,
    ) -> None:
        self._output_size = OutputSize.parse(output_size)
        limits = max_params, max_multi_adds, max_trainable
        self.limits = np.array([np.inf if limit is None else parse_count(limit) for limit in limits], float)
        self.fits = space.fits
        self.is_unconstrained = bool(self.fits.all() and np.isinf(self.limits).all())
        self._tables = [_SizeTable(space, variant, scale) for variant in range(len(space.variants))]
        candidates = [
            Candidate(chain, variant)
            for variant, table in enumerate(self._tables)
            for chain in table.find_smallest_chains(space.min_active)
        ]
        smallest_candidates = _select_non_dominated(candidates, [self.sizes(*candidate) for candidate in candidates])
        self.smallest_feasible = [candidate for candidate in smallest_candidates if self.is_feasible(*candidate)]
        if not self.smallest_feasible:
            raise InputError(self._format_infeasibility(space, smallest_candidates))

    def sizes(self, chain: Chain, variant: int = 0) -> np.ndarray:
        """Return the network's (parameters, Multi-Adds, unique parameters)."""
        return self._convert_to_output_size(self._tables[variant].compute_sizes(chain))

    def cost(self, chain: Chain, variant: int = 0) -> np.ndarray:
        """Return the network's (parameters, Multi-Adds)."""
        return self.sizes(chain, variant)[:2]

    def excess(self, costs: np.ndarray) -> np.ndarray:
        """Return the constraint violation of `costs`, of shape (..., 2) or (..., 3), as a sum of fractions of limits.

        It is zero if every value is strictly below its limit.
        """
        return np.maximum((costs + 1) / self.limits[: costs.shape[-1]] - 1, 0).sum(axis=-1)

    def is_feasible(self, chain: Chain, variant: int = 0) -> bool:
        return bool(self.fits[variant, list(chain)].all() and self.excess(self.sizes(chain, variant)) == 0)

    def excess_after_swap(self, chain: Chain, depth: int, variant: int = 0) -> np.ndarray:
        """Return the constraint violation with each kind at `chain[depth]`. It is infinite for an incompatible kind."""
        sizes = self._convert_to_output_size(self._tables[variant].compute_sizes_after_swap(chain, depth))
        return np.where(self.fits[variant], self.excess(sizes), np.inf)

    def excess_by_variant(self, chain: Chain) -> np.ndarray:
        """Return the constraint violation of `chain` in each variant. It is infinite for an incompatible variant."""
        sizes = self._convert_to_output_size(np.array([table.compute_sizes(chain) for table in self._tables]))
        return np.where(self.fits[:, list(chain)].all(axis=1), self.excess(sizes), np.inf)

    def _convert_to_output_size(self, sizes: np.ndarray) -> np.ndarray:
        """Scale the Multi-Adds in `sizes`, of shape (..., 3), from 720p to the output size, in place."""
        sizes[..., 1] = self._output_size.convert_multi_adds(sizes[..., 1])
        return sizes

    def _format_infeasibility(self, space: SearchSpace, smallest_candidates: list[Candidate]) -> str:
        limits_text = " and ".join(
            f"under {format_count(limit)} {label}"
            for limit, label in zip(self.limits, SIZE_METRICS.values(), strict=True)
            if np.isfinite(limit)
        )
        nearest = min(smallest_candidates, key=lambda candidate: float(self.excess(self.sizes(*candidate))))
        parameter_count, multi_adds, unique_count = self.sizes(*nearest)
        unique_text = "" if unique_count == parameter_count else f" ({unique_count:,} distinct)"
        size_text = "" if self._output_size.is_default else f" at {self._output_size}"
        architecture_text = space.searched_text(space.build_architecture(*nearest))
        return (
            f"No network in this space is {limits_text}. The smallest, '{architecture_text}', "
            f"has {parameter_count:,} parameters{unique_text} and {multi_adds:,} Multi-Adds "
            f"({format_count(multi_adds)}){size_text}. Raise the limit, or search a smaller space."
        )
