"""The spaces around trained networks, their baselines, and the selection of the default space."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from sr_moo import Architecture, InputError, SearchSpace
from sr_moo.operators import BlockSampling
from sr_moo.settings.study import build_study
from sr_moo.space import SPACES, Budget
from sr_moo.space.architecture import split_into_layers
from sr_moo.space.default_space import select_default_space
from sr_moo.space.genome import get_genome_bounds
from sr_moo.space.neighborhood import describe_neighborhood, get_network_types, list_pretrained_architectures
from sr_moo.space.parent_baselines import select_filling_variants, select_pretrained_baselines
from sr_moo.space.pretrained import PRETRAINED_ARCHITECTURES

PRETRAINED = list_pretrained_architectures(include_plain=True)
GATED_PRETRAINED = list_pretrained_architectures(include_plain=False)
# Untied networks with pooled blocks. The plain one has the same width and symmetry as three gated ones.
POOLED_PARENTS = [
    Architecture.parse(f"{chain} width={width} frame=minimal")
    for chain, width in [
        ("X_2_4_3_16 H_4_4_3_16 X_2_4_3_16", 16),
        ("X_3_4_3_16 H_4_4_3_16 " * 2 + "X_3_4_3_16", 16),
        ("X_4_4_3_16 H_4_4_3_16 " * 3 + "X_6_4_3_16", 16),
        ("X_3_4_3_32 H_4_4_3_32 " * 2 + "X_4_4_3_32", 32),
        ("X_4_4_3_32 H_4_4_3_32 " * 4 + "X_6_4_3_32", 32),
        ("L_1_1_16 L_4_3_16 L_1_3_14", 16),
    ]
]
NEIGHBORHOODS = {
    "gated": (SPACES["gated"], GATED_PRETRAINED),
    "mixed": (SPACES["mixed"], PRETRAINED),
    "pooled": (SearchSpace(**describe_neighborhood(POOLED_PARENTS)), POOLED_PARENTS),
}


def compute_latency(architecture):
    """Return a latency that, as on a CPU, is higher per Multi-Add in gated blocks than in plain ones."""
    return 1 + architecture.cost(2).multi_adds / 1e9 * (1 if architecture.chain.startswith("L") else 3)


def exceeds_latency(space, limit, measured, candidate):
    measured.append(candidate)
    return compute_latency(space.build_architecture(*candidate)) >= limit


def build_problem(space):
    return SimpleNamespace(space=space, budget=Budget(space, 2), n_obj=1, **get_genome_bounds(space))


def sample_architectures(space, count):
    genomes = BlockSampling()._do(build_problem(space), count, random_state=np.random.default_rng(0))
    return list(map(space.decode, genomes))


def is_near_a_parent(architecture, parents):
    """Return whether a parent of the same family, width and symmetry is pruned by under 25% or at most doubled."""

    def describe_family(network):
        return get_network_types(network), network.width, network.symmetry

    relatives = [parent for parent in parents if describe_family(parent) == describe_family(architecture)]
    return any(0.75 < architecture.cost(2).params / parent.cost(2).params <= 2 for parent in relatives)


@pytest.mark.parametrize("name", NEIGHBORHOODS)
def test_space_contains_each_parent(name):
    space, parents = NEIGHBORHOODS[name]
    for parent in parents:
        decoded = space.decode(space.encode(parent))
        assert split_into_layers(str(decoded)) == split_into_layers(str(parent))
        assert space.decode(space.encode(space.searched_text(decoded))) == decoded
    assert SearchSpace(**space.settings()) == space


def test_mixed_space_contains_every_pretrained_name_for_any_channel_count():
    space = SPACES["mixed"].replace(channels=1)
    for name in PRETRAINED_ARCHITECTURES:
        candidate = space.find_candidate(Architecture.parse(name))
        assert space.build_architecture(*candidate).cost(3) == Architecture.parse(f"{name} channels=1").cost(3)


@pytest.mark.parametrize(
    "text", ["nano symmetry=8", "nano skip=none", "X_2_4_3_24 width=24 frame=minimal", "X_2_4_3_16 L_1_3_16", "RDN"]
)
def test_network_outside_the_space_has_no_candidate(text):
    assert SPACES["mixed"].find_candidate(Architecture.parse(text)) is None


@pytest.mark.parametrize("scale", [2, 4])
@pytest.mark.parametrize("metric_index", [0, 1], ids=["params", "multi_adds"])
@pytest.mark.parametrize("name", ["gated", "pooled"])
def test_resized_parents_fill_any_cost_limit_within_3_percent(name, metric_index, scale):
    space, parents = NEIGHBORHOODS[name]
    metric = ("params", "multi_adds")[metric_index]
    sizes = [getattr(parent.cost(scale), metric) for parent in parents if parent.chain.startswith("X")]
    for limit in np.geomspace(min(sizes), max(sizes), 5).astype(int).tolist():
        budget = Budget(space, scale, **{f"max_{metric}": limit})
        variants = [space.build_architecture(*variant) for variant in select_filling_variants(space, budget, parents)]
        assert 0.97 * limit <= max(getattr(variant.cost(scale), metric) for variant in variants) < limit


@pytest.mark.parametrize("limit", [10, 24, 50, 110])
def test_resized_parents_fill_a_latency_limit_with_few_measurements(limit):
    space, measured = SPACES["mixed"], []
    is_too_slow = partial(exceeds_latency, space, limit, measured)
    variants = select_filling_variants(space, Budget(space, 2), PRETRAINED, is_too_slow)
    architectures = [space.build_architecture(*variant) for variant in variants]
    assert 0.97 * limit <= max(map(compute_latency, architectures)) < limit
    assert len({architecture.chain.startswith("L") for architecture in architectures}) == 2
    assert len(measured) <= 32


def test_search_without_limits_has_no_filling_variants():
    assert select_filling_variants(SPACES["gated"], Budget(SPACES["gated"], 2), PRETRAINED) == []


def test_baselines_are_the_parents_within_the_limits():
    space, (smallest, second, third, _, _, plain) = NEIGHBORHOODS["pooled"]
    budget = Budget(space, 2, max_multi_adds=third.cost(2).multi_adds)

    def list_costs(is_too_slow=None):
        baselines = select_pretrained_baselines(space, budget, [*POOLED_PARENTS, "RDN"], is_too_slow)
        return [space.build_architecture(*baseline).cost(2) for baseline in baselines]

    assert list_costs() == [second.cost(2), plain.cost(2), smallest.cost(2)]
    assert list_costs(partial(exceeds_latency, space, compute_latency(smallest), [])) == [plain.cost(2)]


def test_no_parent_is_timed_after_a_smaller_one_of_its_family_is_too_slow():
    space, measured = SPACES["mixed"], []
    assert (
        select_pretrained_baselines(space, Budget(space, 2), PRETRAINED, partial(exceeds_latency, space, 0, measured))
        == []
    )
    assert len(measured) == 2


def test_parameters_and_multi_adds_are_separate_objectives():
    correlations = {}
    for name in ("general", "gated"):
        costs = [architecture.cost(2) for architecture in sample_architectures(SPACES[name], 300)]
        correlations[name] = np.corrcoef([(cost.params, cost.multi_adds) for cost in costs], rowvar=False)[0, 1]
    assert correlations["general"] > 0.999 and correlations["gated"] < 0.97


@pytest.mark.parametrize("name", ["mixed", "pooled"])
def test_samples_are_gated_or_plain_and_mostly_near_a_parent(name):
    space, parents = NEIGHBORHOODS[name]
    samples = sample_architectures(space, 60)
    assert {frozenset(block.type == "L" for block in sample.blocks) for sample in samples} == {
        frozenset([True]),
        frozenset([False]),
    }
    assert np.mean([is_near_a_parent(sample, parents) for sample in samples]) > 0.6


@pytest.mark.parametrize(
    ("limits", "uses_latency", "expected"),
    [
        ({}, False, "gated"),
        ({"multi_adds": 2e10 / 2.25, "params": None}, False, "gated"),
        ({"multi_adds": 1e12}, True, "mixed"),
        ({"multi_adds": 8e9, "params": 5000}, False, None),
    ],
)
def test_default_space_depends_on_the_limits(limits, uses_latency, expected):
    assert select_default_space(2, limits, uses_latency=uses_latency) == expected


def test_limit_that_only_a_narrower_network_meets_has_no_default_space():
    limit = int(0.52 * GATED_PRETRAINED[0].cost(4).params)
    assert select_default_space(4, {"params": limit}, uses_latency=False) is None
    assert Budget(SPACES["light"], 4, max_params=limit).smallest_feasible


@pytest.mark.parametrize(
    "text",
    [
        "X_64_2_5_24 width=24 symmetry=8",
        "X_1_8_7_7 width=7 tail=paper skip=none",
        "X_2_1_1_8 X_7_4_3_16 W_2_2_3_8_3 width=8 symmetry=4",
        "H_2_4_3_8 width=8",
        "L_7_5_12 L_2_3_20 width=12",
        "L_3_3_8 width=16",
    ],
)
def test_default_space_contains_a_custom_parent(text):
    parent = Architecture.parse(f"{text} frame=minimal")
    space = select_default_space(2, {}, uses_latency=False, parent=parent)
    budget = Budget(space, 2, max_params=parent.cost(2).params + 1)
    (baseline,) = select_pretrained_baselines(space, budget, [parent])
    assert split_into_layers(str(space.build_architecture(*baseline))) == split_into_layers(str(parent))
    assert all(budget.is_feasible(*variant) for variant in select_filling_variants(space, budget, [parent]))


@pytest.mark.parametrize("text", ["RDN", "X_2_4_3_16 width=16", "X_2_4_3_16 L_1_3_16 width=16 frame=minimal"])
def test_parent_of_another_family_has_no_default_space(text):
    assert select_default_space(2, {}, uses_latency=False, parent=Architecture.parse(text)) is None


def test_space_table_selects_or_removes_subspaces():
    def list_variants(**table):
        space = build_study(None, {"space": {"base": "mixed", **table}}).space
        return {(variant.width, variant.symmetry) for variant in space.variants}

    assert list_variants(width=16) == {(16, parent.symmetry) for parent in PRETRAINED if parent.width == 16}
    assert list_variants(types="X") == {(parent.width, parent.symmetry) for parent in GATED_PRETRAINED}
    assert list_variants(width=[16, 40], symmetry=8) == {(16, 8), (40, 8)}


@pytest.mark.parametrize(
    ("subspace", "message"),
    [
        ("types=X width=16", "must be like 'types=XH width=16 symmetry=4'"),
        ("types=Z width=16 symmetry=1", "must be like"),
        ("types=X width=24 symmetry=1", r"width must have the values of the subspaces, \[24\], got \[16\]"),
    ],
)
def test_invalid_subspace_is_rejected(subspace, message):
    with pytest.raises(InputError, match=message):
        SearchSpace(["X_1_4_3_16"], width=16, subspaces=[subspace])
