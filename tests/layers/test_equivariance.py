"""Weight tying, tested against torch's reflections and rotations, and the unique values in a trained model."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import sr_moo
from sr_moo import Architecture, InputError, ModuleBlocks, SearchSpace, TorchEvaluator
from sr_moo.networks import SRNetwork, save_model
from sr_moo.training import loop
from sr_moo.training.initialization import build_initial_network

MINIMAL = "X_1_2_3_16 L_1_5_32 X_1_2_5_16 L_1_1_16 width=16 frame=minimal"
DENSE = "S_2_8_16 G_4_32_8 R_2_8_8 width=32 entry=8"
IMAGE = torch.rand(1, 3, 13, 18, generator=torch.Generator().manual_seed(0))
ROTATIONS = lambda x: x.rot90(1, (-2, -1)), lambda x: x.flip(-2, -1)
REFLECTIONS = lambda x: x.flip(-1), lambda x: x.flip(-2), lambda x: x.mT


def compute_equivariance_error(network, image=IMAGE, transforms=ROTATIONS + REFLECTIONS):
    with torch.no_grad():
        output = network(image)
        return max((network(transform(image)) - transform(output)).abs().max().item() for transform in transforms)


def count_unique_values(network):
    """Count the unique absolute values, excluding the zeros that a symmetry forces."""
    return sum(len(parameter[parameter != 0].abs().unique()) for parameter in network.parameters())


@pytest.fixture
def train_network(quick_settings, tmp_path):
    def train(text, blocks=(), **settings):
        result = sr_moo.train(
            text, out=tmp_path / "m", blocks=blocks, overwrite=True, verbose=False, **quick_settings | settings
        )
        return sr_moo.load_model(result.path, blocks)

    return train


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("text", [MINIMAL, DENSE, f"{DENSE} tail=paper skip=none"])
def test_trained_network_is_equivariant_to_reflections_and_rotations(train_network, text, scale):
    network = train_network(f"{text} symmetry=8", scale=scale, steps=4)
    assert compute_equivariance_error(network) < 1e-5
    # Two learned values may be equal by chance.
    assert network.architecture.trainable(scale) == pytest.approx(count_unique_values(network), abs=4)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("text", ["X_1_2_3_12 L_1_5_4 width=12 frame=minimal", "S_2_4_12 G_4_16_4 width=16 tail=paper"])
def test_order_4_is_equivariant_to_rotations_only(train_network, text, scale):
    network = train_network(f"{text} symmetry=4", scale=scale, steps=4)
    assert compute_equivariance_error(network, transforms=ROTATIONS) < 1e-5
    assert compute_equivariance_error(network, transforms=REFLECTIONS) > 1e-3
    assert network.architecture.trainable(scale) == pytest.approx(count_unique_values(network), abs=2)


def test_untied_network_is_not_equivariant(train_network):
    assert compute_equivariance_error(train_network(MINIMAL)) > 1e-3


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_order_16_is_equivariant_to_negation(train_network, scale):
    network = train_network(f"{MINIMAL} symmetry=16", scale=scale, steps=4)
    assert compute_equivariance_error(network) < 1e-5
    assert network.architecture.trainable(scale) == pytest.approx(count_unique_values(network), abs=2)
    torch.testing.assert_close(network(1 - IMAGE), 1 - network(IMAGE))


@pytest.mark.parametrize(
    ("text", "order"),
    [("C_2_16_16_2 width=16", 16), ("C_3_8_16 B_1_32 M_1_32 width=8", 8), ("C_3_4_16 B_1_16 M_1_16 width=4", 4)],
)
def test_pooling_blocks_are_equivariant_at_multiples_of_window_size(train_network, text, order):
    transforms = ROTATIONS if order == 4 else ROTATIONS + REFLECTIONS
    assert compute_equivariance_error(train_network(f"{text} symmetry={order}"), IMAGE[..., :8, :16], transforms) < 1e-5


def test_optimizer_step_sums_gradients_of_tied_weights(quick_settings):
    # Adam's first update of each orbit has the opposite sign to the sum of its members' gradients.
    evaluator = TorchEvaluator(**quick_settings, recipe="paper")
    network, reference = (SRNetwork("L_1_3_8 width=8 frame=minimal symmetry=8") for _ in range(2))
    trainer = loop.Trainer(network, evaluator.images, evaluator.recipe, 1, 0)
    lr, hr = trainer._patch_loader[0]
    trainer.run_until(1)
    functional.l1_loss(reference(lr), hr).backward()
    before, after = reference.blocks[0][0].weight, network.blocks[0][0].weight
    for value in before.unique():
        members = before == value
        assert members.sum() == 8
        assert (after[members] - value).sign().tolist() == [-before.grad[members].sum().sign().item()] * 8


def test_search_returns_credits_and_equivariant_models(quick_settings, tmp_path):
    space = {"base": "light", "width": 16, "out": [8, 16], "layers": 1, "widening": 2, "slots": 3}
    settings = {"population": 3, "generations": 1, "workers": 0, "final_steps": 0, "verbose": False, "init": "none"}
    result = sr_moo.search(out=tmp_path, space=space, **settings, **quick_settings)
    for row in result.history.itertuples():
        architecture = Architecture.parse(row.architecture)
        assert len(row.credits) == len(architecture.blocks)
        assert any(row.credits)
        assert row.trainable == architecture.trainable(2) < row.params / 7
    assert compute_equivariance_error(sr_moo.load_model(result.model_path(result.pick()["id"]))) < 1e-5


def test_fine_tuning_may_change_symmetry(train_network, tmp_path):
    train_network(f"{MINIMAL} symmetry=16")
    initial_path = tmp_path / "start"
    initial_path.write_bytes((tmp_path / "m").read_bytes())
    assert compute_equivariance_error(train_network(None, init=initial_path, scale=3)) < 1e-5
    order_8_network = train_network(f"{MINIMAL} symmetry=8", init=initial_path)
    assert (
        compute_equivariance_error(order_8_network)
        < 1e-5
        < (order_8_network(1 - IMAGE) + order_8_network(IMAGE) - 1).abs().max()
    )
    order_4_network = train_network(f"{MINIMAL} symmetry=4", init=initial_path)
    assert (
        compute_equivariance_error(order_4_network, transforms=ROTATIONS)
        < 1e-5
        < compute_equivariance_error(order_4_network, transforms=REFLECTIONS)
    )
    initial_path.write_bytes((tmp_path / "m").read_bytes())
    assert compute_equivariance_error(train_network(f"{MINIMAL} symmetry=16", init=initial_path)) < 1e-5


def test_fine_tuning_in_the_full_frame_cannot_raise_symmetry(quick_settings, tmp_path):
    save_model(SRNetwork(f"{DENSE} symmetry=4"), tmp_path / "m")
    with pytest.raises(InputError, match="only by its channels, a lower symmetry"):
        sr_moo.train(f"{DENSE} symmetry=8", init=tmp_path / "m", out=tmp_path / "n", **quick_settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S_2_8_8 S_2_12_8 symmetry=8", "block S_2_12_8 cannot have symmetry=8: .* 8 channels of growth, and has 12"),
        ("G_4_16_16 symmetry=8", "block G_4_16_16 .* in each group, and has 4"),
        ("L_1_3_24 symmetry=16", "block L_1_3_24 "),
        ("X_1_1_3_8 symmetry=8", "block X_1_1_3_8 .* gates"),
        ("P_1_32 symmetry=8", "block P_1_32 .* edge filters"),
        ("L_1_3_8 width=12 symmetry=8", "frame .* width, and has 12"),
        ("L_1_3_8 tail=muxout symmetry=8", "tail=muxout cannot"),
        ("L_1_3_8 width=16 tail=paper symmetry=8", "tail=paper .* has 12"),
        ("L_1_3_8 symmetry=2", "Choose 1, 4, 8 or 16"),
    ],
)
def test_non_equivariant_architectures_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        Architecture.parse(text)


class Custom(nn.Module):
    def __init__(self, width, defect):
        super().__init__()
        self.defect = defect
        kernel = (1, 3) if defect == "wide" else (3, 3)
        self.values = nn.Conv2d(width, 2 * width, kernel, padding=(kernel[0] // 2, 1), groups=2)
        self.mix = nn.Linear(width, width)
        self.activation = nn.PReLU()
        self.norm = nn.BatchNorm2d(width) if defect == "statistics" else nn.Identity()
        self.gain = nn.Parameter(torch.zeros(1, width, 1, 1))

    def forward(self, x):
        values, gates = self.values(x).chunk(2, 1)
        y = self.norm(self.activation(values) * self.mix(gates.movedim(1, -1)).movedim(-1, 1).sigmoid())
        return x + self.gain * {"shuffle": y.roll(1, 1), "shift": y.roll(1, 3)}.get(self.defect, y)


CUSTOM_BLOCKS = ModuleBlocks(Custom, defect=["none", "wide", "shuffle", "shift", "statistics"], out=[16])


def test_custom_block_can_be_equivariant(train_network):
    network = train_network("Custom_none_16 width=8 frame=minimal symmetry=8", CUSTOM_BLOCKS)
    assert compute_equivariance_error(network) < 1e-5
    assert network.architecture.trainable(2) == pytest.approx(count_unique_values(network), abs=1)


@pytest.mark.parametrize("defect", ["wide", "shuffle", "shift", "statistics"])
def test_non_equivariant_custom_block_is_rejected_before_training(defect, tmp_path):
    (config,) = (candidate for candidate in CUSTOM_BLOCKS.kinds() if defect in candidate.name)
    with pytest.raises(InputError, match=f"block Custom_{defect}_16 .* with symmetry=8"):
        sr_moo.train(Architecture((config,), symmetry=8), out=tmp_path / "m", train="never read")
    with pytest.raises(InputError, match=f"block Custom_{defect}_16 .* with symmetry=8"):
        sr_moo.search(out=tmp_path / "run", space=SearchSpace([config], symmetry=8), train="never read")


def test_tying_preserves_initial_weight_norm(quick_settings):
    recipe = TorchEvaluator(**quick_settings).recipe
    untied = Architecture.parse("S_2_32_32 X_1_4_3_32 L_1_3_32")
    networks = [
        build_initial_network(architecture, 2, recipe, 0) for architecture in (untied, replace(untied, symmetry=8))
    ]
    for untied_weight, tied_weight in zip(*(network.parameters() for network in networks), strict=True):
        assert tied_weight.norm().item() == pytest.approx(untied_weight.norm().item(), rel=0.15)
