"""Guards for code that looks up a submodule, and would silently skip one that was renamed or changed its type."""

import pytest
import torch
from torch import nn

from sr_moo.inference.inference_model import InferenceModel
from sr_moo.networks import build_network
from sr_moo.space import parse_model
from sr_moo.training.initialization import build_initial_network
from sr_moo.training.recipes import SEARCH_RECIPES


def build_inference_model(text):
    return InferenceModel(build_network(parse_model(text), 2, 0))


@pytest.mark.parametrize("text", ["SRes", "HRes"])
def test_deployment_replaces_every_bicubic_upsample(text):
    def count_upsamples(network):
        return sum(isinstance(module, nn.Upsample) and module.mode == "bicubic" for module in network.modules())

    assert count_upsamples(build_network(parse_model(text), 2, 0)) > 0
    assert count_upsamples(build_inference_model(text)) == 0


def test_quick_start_keeps_the_default_weights_of_the_dense_block_exit():
    architecture = parse_model("S_2_4_8 width=8")
    (default_block,) = build_network(architecture, 2, 0).blocks
    (initialized_block,) = build_initial_network(architecture, 2, SEARCH_RECIPES["fast"], 0).blocks
    assert torch.equal(initialized_block.exit.weight, default_block.exit.weight)
    assert not torch.equal(initialized_block.entry.weight, default_block.entry.weight)
