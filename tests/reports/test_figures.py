"""Architecture diagrams, the choice of crops, and the plot of published networks."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure
from torch import nn

from sr_moo import InputError, reports, score_table
from sr_moo.blocks.cost import Cost
from sr_moo.blocks.registry import get_built_in_types
from sr_moo.inference.scoring import DatasetScore, ImageScore, Scores
from sr_moo.networks.network import build_network
from sr_moo.reports.crops import cut_most_different_windows
from sr_moo.reports.diagrams import compute_diagram_size
from sr_moo.reports.layer_graph import build_layer_graph, get_block_structure
from sr_moo.space import parse_model


def assert_labels_are_legible(ax):
    ax.figure.draw_without_rendering()
    boxes = {text: text.get_window_extent().padded(-1) for text in [*ax.texts, *ax.get_legend().get_texts()]}
    assert not [(first, second) for first, second in combinations(boxes, 2) if boxes[first].overlaps(boxes[second])]
    assert all(ax.figure.bbox.contains(*corner) for box in boxes.values() for corner in box.corners())


def test_every_built_in_type_has_a_structure():
    assert not [name for name in get_built_in_types() if get_block_structure(name) == get_block_structure("Custom")]


@pytest.mark.parametrize(
    "text", ["swift", "R_3_8_12 G_2_12_12 R_2_8_8 width=16 tail=paper", "L_2_3_8 tail=muxout", "SRes channels=1"]
)
def test_drawn_convolutions_equal_those_of_the_torch_network(text):
    nodes = build_layer_graph(parse_model(text), scale=4).nodes
    drawn = [(int(node.label[0]), node.channels) for node in nodes if node.label[0].isdigit()]
    expected = [
        (module.kernel_size[0], module.out_channels)
        for name, module in build_network(text, scale=4).named_modules()
        if isinstance(module, nn.Conv2d) and not name.endswith("projection")  # that one is on a skip connection
    ]
    assert sorted(drawn) == sorted(expected)


@pytest.mark.parametrize(
    ("text", "expected_skips"),
    [
        ("L_3_3_8 width=8 frame=minimal skip=none", []),
        ("X_2_2_3_8 width=8 frame=minimal", [((1,), 3), ((3,), 5), ((0,), 8)]),
        ("H_1_2_3_8 width=8 frame=minimal skip=none", [((2,), 4), ((1,), 6)]),
        ("R_1_8_8 R_1_8_8 width=8 skip=none", [((2,), 5), ((5,), 8), ((5,), 9), ((1,), 11)]),
    ],
)
def test_skip_connections(text, expected_skips):
    assert [skip[:2] for skip in build_layer_graph(parse_model(text), scale=2).skips] == expected_skips


@pytest.mark.parametrize(
    "text",
    [
        "L_3_3_16 frame=minimal",
        "L_1_1_8 width=8 frame=minimal",
        "X_3_4_3_32 W_3_2_5_32_2 L_3_3_24 H_3_4_3_32 " * 5 + "frame=minimal",
        "S_4_16_24 C_4_16_32_2 Mine_a_16 P_2_24 B_2_24 M_2_24",
        "HRes",
    ],
    ids=["3 layers", "1 layer", "60 layers", "full frame", "HRes"],
)
def test_diagram_is_legible_at_the_width_of_a_page(text):
    size = compute_diagram_size(text)
    assert size[0] < 8
    assert_labels_are_legible(reports.plot_architecture(text, Figure(size, layout="constrained").subplots()))


@pytest.mark.parametrize(("architecture", "scale", "message"), [(3, 2, "got a int"), ("nano", 5, "got 5")])
def test_invalid_diagram_arguments_are_rejected(architecture, scale, message):
    with pytest.raises(InputError, match=message):
        reports.plot_architecture(architecture, scale=scale)


def test_windows_are_cut_where_the_networks_differ_most():
    cells = np.zeros((5, 4, 96, 96, 3), np.uint8)  # bicubic, two networks and the ground truth
    cells[:, [0, 3]] = np.random.default_rng(0).integers(256, size=(5, 2, 96, 96, 3))  # not between networks
    cells[4, 1, 50:90, 3:43], cells[2, 2, :40, 56:], cells[3, 1, 9:49, 9:49] = 30, 20, 10
    cells[0] = np.roll(cells[4], 7, axis=2)  # an overlapping crop of the same image
    windows = cut_most_different_windows(cells)
    assert windows[:, 1:3].min(axis=(2, 3, 4)).tolist() == [[30, 0], [0, 20], [10, 0]]


def test_published_plot_has_small_networks_sources_and_evaluated_models():
    scores = Scores("mine $1 $2", 2, Cost(multi_adds=9 * 10**9), [DatasetScore("set5", [ImageScore("a", 37.2, 0.9)])])
    ax = reports.plot_published(scores, Figure((7, 4.5), layout="constrained").subplots())
    points = {text.get_text(): text.xy for text in ax.texts}
    assert points["SESR-M11"] == (6.3e9, 37.58) and points[r"mine \$1 \$2"] == (9e9, 37.2) and "nano" in points
    assert any("Bhardwaj et al., 2022*" in text and "secondary source" in text for text in points)
    assert_labels_are_legible(ax)
    with pytest.raises(InputError, match="on Set14 at x2"):
        reports.plot_published(scores, dataset="Set14")
    with pytest.raises(InputError, match="no published scores for dataset='Set6'"):
        reports.plot_published(dataset="Set6")


def test_published_table_leaves_unquoted_scores_empty():
    datasets = [DatasetScore(name, [ImageScore("a", 30, 0.9)]) for name in ("Set5", "Set14")]
    rows = score_table(Scores("mine", 2, None, datasets), "csv", published=True).splitlines()
    assert "x2,SESR-M5 (published),3.1,14,37.3900,,," in rows
