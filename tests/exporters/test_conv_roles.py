"""The classification of convolutions for fp16 conversion and int8 quantization."""

import pytest
from torch import nn

import sr_moo
from sr_moo.exporters.onnx.conv_roles import ConvRole, find_conv_roles
from sr_moo.exporters.onnx.translation import build_onnx_graph
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.networks import build_network
from sr_moo.space import parse_model


class AmbiguousNames(nn.Module):
    """A custom block whose learned convolutions have the attribute names of built-in fixed ones."""

    def __init__(self, width):
        super().__init__()
        self.fixed = nn.Conv2d(width, width, 1)
        self.shift = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return self.shift(self.fixed(x).relu())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "X_1_2_3_8 width=8 frame=minimal",
            {
                "fixed.weight": ConvRole.BICUBIC_SKIP,
                "energy.weight": ConvRole.MEAN_SQUARE,
                "broadcast.weight": ConvRole.FLOAT_ONLY,
                "shift.weight": ConvRole.FLOAT_ONLY,
            },
        ),
        (
            "L_1_3_8 width=8 frame=minimal",
            {"fixed.weight": ConvRole.BICUBIC_SKIP, "negation.weight": ConvRole.IMAGE_FILTER},
        ),
        (
            "HRes width=8",
            {
                "fixed.weight": ConvRole.BICUBIC_SKIP,
                "projection.kernel": ConvRole.IMAGE_FILTER,
                "selection.weight": ConvRole.FLOAT_ONLY,
            },
        ),
    ],
)
def test_each_fixed_convolution_of_an_exported_graph_has_its_role(text, expected):
    model = InferenceModel(build_network(parse_model(text), 2, 0))
    conv_roles = find_conv_roles(model)
    weight_names = {node.input[1] for node in build_onnx_graph(model).graph.node if node.op_type == "Conv"}
    actual = {".".join(name.split(".")[-2:]): conv_roles[name] for name in weight_names & conv_roles.keys()}
    assert actual == expected


def test_attribute_names_of_a_custom_block_do_not_decide_its_roles():
    architecture = sr_moo.Architecture.parse("AmbiguousNames_8 width=8", [sr_moo.ModuleBlocks(AmbiguousNames, out=[8])])
    conv_roles = find_conv_roles(InferenceModel(build_network(architecture)))
    assert list(conv_roles.values()) == [ConvRole.BICUBIC_SKIP]
