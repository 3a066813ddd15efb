"""Closed-form costs against published values, fvcore and torch, and the text form of architectures."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import TESTS_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from sr_moo import Architecture, InputError, RunError
from sr_moo.networks import SRNetwork, count_cost
from sr_moo.space import NAMED_ARCHITECTURES, SPACES, Budget, DenseBlocks, DenseKind

CHAIN = "S_4_16_24 G_8_24_48 C_6_16_64 G_4_32_16 S_8_48_48"
PAPER_BUDGET = Budget(SPACES["paper"], 3)

ARCHITECTURES = st.builds(
    Architecture,
    st.lists(
        st.sampled_from(DenseBlocks("SGCR", (1, 2, 4), (8, 16, 24), (8, 16, 24)).kinds()), min_size=1, max_size=3
    ).map(tuple),
    width=st.sampled_from([6, 16, 32]),
    tail=st.sampled_from(["lean", "paper", "wide", "muxout"]),
    skip=st.sampled_from(["bicubic", "none"]),
    entry=st.sampled_from([None, 24]),
)


@pytest.mark.parametrize(
    ("name", "weights", "multi_adds"),
    [
        ("S_6_32_32", 82_944, 19_110_297_600),
        ("G_6_32_32", 73_984, 17_045_913_600),
        ("C_6_32_32_3", 77_568, 11_147_673_600),
    ],
)
def test_block_cost_matches_reference_implementation(name, weights, multi_adds):
    (cost,) = Architecture.parse(name).compute_block_costs(2)
    assert (cost.weights, cost.multi_adds) == (weights, multi_adds)


def test_chain_and_network_costs_match_reference_implementation():
    architecture = Architecture.parse(f"{CHAIN} tail=paper skip=none")
    assert [cost.weights for cost in architecture.compute_block_costs(2)] == [14_720, 68_544, 24_576, 47_104, 268_032]
    for cost in (architecture.cost(2), count_cost(SRNetwork(architecture))):
        assert (cost.weights, cost.multi_adds) == (476_968, 108_660_326_400)


def test_rdn_matches_table_1():
    cost = count_cost(SRNetwork("RDN"))
    assert cost == Architecture.parse("rdn").cost(2)
    assert (cost.weights, round(cost.multi_adds / 1e9, 2)) == (1_017_216, 235.56)


@pytest.mark.parametrize("name", NAMED_ARCHITECTURES)
def test_named_architecture_weight_count_approximates_table_1(name):
    assert Architecture.parse(name).cost(2).weights == pytest.approx(1_017_000, rel=0.04)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(ARCHITECTURES, st.sampled_from([2, 3, 4]))
def test_closed_form_cost_equals_fvcore_and_torch_counts(architecture, scale):
    network = SRNetwork(architecture, scale)
    cost = architecture.cost(scale)
    assert cost == count_cost(network)
    assert cost.params == sum(parameter.numel() for parameter in network.parameters())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 3, 2, 6))
    assert counter.get_total_flops() * (1280 * 720 // scale**2) == 2 * 12 * cost.multi_adds


def test_operator_unsupported_by_fvcore_raises_run_error():
    network = SRNetwork("S_2_8_8")
    network.blend = torch.nn.Conv2d(32, 32, 3, padding="same")
    with pytest.raises(RunError, match="as free"):
        count_cost(network)


def test_flop_counting_preserves_torch_jit_and_rng_state():
    program = """
import torch
from sr_moo.networks.flop_count import verify_flop_counter
jit_attributes, rng_state = dict(vars(torch.jit)), torch.get_rng_state()
verify_flop_counter()
assert vars(torch.jit) == jit_attributes and torch.equal(torch.get_rng_state(), rng_state)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "command",
    [["search"], ["train", "S_2_8_8"], ["search", "--blocks", TESTS_DIRECTORY / "fixtures/blocks.py"]],
    ids=range(3),
)
def test_broken_flop_counter_is_reported_before_reading_inputs(command, monkeypatch, cli, tmp_path):
    monkeypatch.setitem(sys.modules, "sr_moo.networks.fvcore_import", None)
    result = cli(*command, "--train", "nonexistent directory", "--out", tmp_path / "out", status=1)
    assert "fvcore cannot count Multi-Adds on torch" in result.stderr and not list(tmp_path.iterdir())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 449), min_size=1, max_size=20).map(tuple))
def test_cost_lookup_table_equals_closed_form(chain):
    cost = SPACES["paper"].build_architecture(chain).cost(3)
    assert PAPER_BUDGET.cost(chain).tolist() == [cost.params, cost.multi_adds]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(ARCHITECTURES)
def test_architecture_text_round_trips(architecture):
    assert Architecture.parse(str(architecture)) == architecture


@pytest.mark.parametrize(
    "text", ["S_4_16_24,C_6_16_32", "s_4_16_24,  c_6_16_32_3 width = 32", "['S_4_16_24', 'C_6_16_32']\n"]
)
def test_parser_accepts_any_case_and_separators(text):
    assert Architecture.parse(text) == Architecture((DenseKind("S", 4, 16, 24), DenseKind("C", 6, 16, 32, 3)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1 to 200 blocks"),
        ("S_4_16", "'S_4_16' is not a block"),
        ("Z_4_16_16", "type must be"),
        ("S_4_16_16_2", "is not a block"),
        ("G_4_18_16", "multiple of 4"),
        ("S_0_16_16", "layers"),
        ("S_4_16_16 widht=3", "Did you mean 'width'"),
        ("S_4_16_16 tail=papr", "Did you mean 'paper'"),
        ("S_4_16_16 width=16 width=24", "twice"),
        ("SRDM", "Did you mean 'SRDN'"),
    ],
)
def test_invalid_architecture_text_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        Architecture.parse(text)


def test_cost_command_reports_totals_and_blocks(cli):
    report = json.loads(cli("cost", *CHAIN.split(), "tail=paper", "skip=none", "--json").stdout)
    assert (report["params"], report["multi_adds"]) == (478_987, 108_660_326_400)
    assert report["blocks"][2] | {"name": "C_6_16_64_3", "weights": 24_576} == report["blocks"][2]
    assert "14,720" in cli("cost", CHAIN).stdout
    assert "must be 1, 2, 3 or 4" in cli("cost", CHAIN, "--scale", 5, status=2).stderr


@pytest.mark.parametrize("text", ["S_2_8_8", "P_2_8"])
def test_cost_is_independent_of_requires_grad(text):
    assert count_cost(SRNetwork(text).requires_grad_(False)) == Architecture.parse(text).cost(2)
