"""The block registry, tested with a toy family that only this file defines."""

import runpy
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import FakeEvaluator
from torch import nn

import sr_moo
from sr_moo import Architecture, InputError, SearchSpace
from sr_moo.blocks import registry
from sr_moo.blocks.cost import compute_conv_cost, count_input_pixels
from sr_moo.blocks.family import BuiltInFamily
from sr_moo.blocks.rules import check_hyperparameter, combine_choices, parse_hyperparameters
from sr_moo.networks import SRNetwork, count_cost, save_model
from sr_moo.reports import plot_architecture
from sr_moo.settings import space_table
from sr_moo.space.architecture import split_into_layers

ARCHITECTURE = "T_2_8 L_1_3_8 T_3_16 width=8 frame=minimal"


@dataclass(frozen=True)
class DilatedConfig:
    dilation: int
    out: int

    def __post_init__(self):
        check_hyperparameter(self, "dilation", range(1, 5))

    @classmethod
    def parse(cls, name):
        return cls(*parse_hyperparameters(name, "T_dilation_out", "T_2_16"))

    @property
    def name(self):
        return f"T_{self.dilation}_{self.out}"

    def cost(self, inputs, scale):
        return compute_conv_cost(inputs, self.out, 3, count_input_pixels(scale))


@dataclass(frozen=True)
class DilatedBlocks:
    dilation: Sequence[int] = (1, 2, 3, 4)
    out: Sequence[int] = (8, 16)

    def kinds(self):
        return [DilatedConfig(*values) for values in combine_choices(self.dilation, self.out)]


class DilatedBlock(nn.Sequential):
    def __init__(self, block_config, in_channels):
        dilation = block_config.dilation
        super().__init__(nn.Conv2d(in_channels, block_config.out, 3, padding=dilation, dilation=dilation), nn.ReLU())


DILATED_FAMILY = BuiltInFamily(
    type_colors={"T": "#ff0000"},
    config_class=DilatedConfig,
    choices_class=DilatedBlocks,
    module_factory=f"{__name__}:DilatedBlock",
)


class DilationEvaluator(FakeEvaluator):
    def evaluate(self, request):
        credits = [0.1 * block_config.dilation for block_config in request.architecture.blocks]
        return sr_moo.Evaluation(psnr=30 + sum(credits), credits=credits)


@pytest.fixture
def registered_family(monkeypatch):
    monkeypatch.setattr(registry, "BUILT_IN_FAMILIES", (*registry.BUILT_IN_FAMILIES, DILATED_FAMILY))


def test_unregistered_type_is_rejected_with_the_registered_types():
    with pytest.raises(InputError, match="type must be one of S, G, C, R, P, B, M, X, L, H, W, got 'T'"):
        Architecture.parse(ARCHITECTURE)


def test_registered_family_parses_and_validates(registered_family):
    architecture = Architecture.parse(ARCHITECTURE.lower())
    assert architecture.blocks[::2] == (DilatedConfig(2, 8), DilatedConfig(3, 16))
    assert Architecture.parse(str(architecture)) == architecture
    assert not architecture.custom_types
    with pytest.raises(InputError, match="dilation must be from 1 to 4, got 9"):
        Architecture.parse("T_9_8")
    with pytest.raises(InputError, match="Expected T_dilation_out"):
        Architecture.parse("T_8")


def test_registered_family_builds_with_its_closed_form_cost(registered_family):
    network = SRNetwork(ARCHITECTURE)
    assert isinstance(network.blocks[0], DilatedBlock)
    assert count_cost(network) == network.architecture.cost(2)


def test_registered_family_supports_weight_tying(registered_family):
    network = SRNetwork(f"{ARCHITECTURE} symmetry=8")
    image = torch.rand(1, 3, 9, 9)
    torch.testing.assert_close(network(image.rot90(1, (2, 3))), network(image).rot90(1, (2, 3)))
    with pytest.raises(InputError, match="T_1_12 cannot have symmetry=8"):
        Architecture.parse("T_1_12 symmetry=8")


def test_registered_family_saves_and_loads_without_blocks_argument(registered_family, tmp_path):
    network = SRNetwork(ARCHITECTURE, seed=1)
    save_model(network, tmp_path / "model.safetensors")
    image = torch.rand(1, 3, 9, 7)
    torch.testing.assert_close(sr_moo.load_model(tmp_path / "model.safetensors")(image), network(image))


def test_registered_family_is_searched_within_limits(registered_family, tmp_path):
    space = SearchSpace([DilatedBlocks()], slots=4, min_active=1, width=[8, 16], frame="minimal", same_width=True)
    sr_moo.search(out=tmp_path, evaluator=DilationEvaluator(), space=space, max_params=5000, verbose=False)
    history = sr_moo.load_run(tmp_path).history
    assert len(history) == 24
    for row in history.itertuples():
        architecture = Architecture.parse(row.architecture)
        assert row.params == architecture.cost(2).params < 5000
        assert row.psnr == pytest.approx(30 + 0.1 * sum(block_config.dilation for block_config in architecture.blocks))


def test_registered_hyperparameter_is_a_key_of_the_space_table(registered_family):
    # The table's fields are declared on import, so its module is executed again after the registration.
    table_class = runpy.run_path(space_table.__file__)["SpaceTable"]
    space = table_class.from_values({"types": "LT", "dilation": [2, 3], "kernel": 3, "layers": 1}).build("light", ())
    assert [block_config.name for block_config in space.kinds] == ["L_1_3_8", "T_2_8", "T_3_8"]
    with pytest.raises(InputError, match="X, L blocks have no 'dilation'"):
        table_class.from_values({"dilation": 2}).build("light", ())


def test_registered_family_is_plotted_in_its_color(registered_family):
    block_patch = plot_architecture(ARCHITECTURE).patches[1]
    assert block_patch.get_facecolor() == (1, 0, 0, 1)


@pytest.mark.parametrize("type_name", ["S", "t", "TT"])
def test_duplicate_or_malformed_type_name_is_rejected(monkeypatch, type_name):
    family = replace(DILATED_FAMILY, type_colors={type_name: "#ff0000"})
    monkeypatch.setattr(registry, "BUILT_IN_FAMILIES", (*registry.BUILT_IN_FAMILIES, family))
    with pytest.raises(ValueError, match=f"one unused uppercase letter, got '{type_name}'"):
        registry.get_built_in_types()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("X_2_4_3_8 L_2_3_8 width=8 frame=minimal", "X_1_4_3_8 X_1_4_3_8 L_1_3_8 L_1_3_8 width=8 frame=minimal"),
        ("S_2_8_8 P_2_8 XL_2_8 frame=minimal", "S_2_8_8 P_2_8 XL_2_8 frame=minimal"),
        ("X_2_4_3_8 width=8", "X_2_4_3_8 width=8"),
    ],
)
def test_only_layer_sequences_in_the_minimal_frame_are_split(text, expected):
    assert split_into_layers(text) == expected


def test_parsing_and_costing_do_not_import_torch():
    program = """
import sys
from sr_moo.space import Architecture
Architecture.parse("S_2_8_8 P_1_8 X_1_2_3_8 L_1_3_8").cost(2)
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
