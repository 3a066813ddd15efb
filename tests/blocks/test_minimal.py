"""The gated and single-convolution blocks, the minimal frame, and their training recipe."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_photo
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import fractional_matrix_power
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import sr_moo
from sr_moo import Architecture, InputError, SearchSpace, TorchEvaluator
from sr_moo.inference.tiling import TiledUpscaler
from sr_moo.networks import SRNetwork, count_cost
from sr_moo.networks.model_file import read_training_metadata
from sr_moo.networks.weight_inheritance import inherit_weights
from sr_moo.space import Budget, GatedBlocks, SingleBlocks
from sr_moo.training import compiling, loop
from sr_moo.training.losses import reconstruction
from sr_moo.training.optimizers import shampoo
from sr_moo.training.recipes import Recipe, get_retraining_recipes

CHAIN = "X_2_2_3_8 L_2_3_16 L_1_1_8 width=8 frame=minimal symmetry=8"
BLOCK_CONFIGS = [
    *GatedBlocks((1, 2), (1, 3), (1, 5), (4, 6)).kinds(),
    *SingleBlocks((1, 2), (1, 3, 7), (5, 8)).kinds(),
]
FRAMES = st.sampled_from(["minimal", "full"])


@pytest.fixture(scope="module")
def trained_model(quick_settings, tmp_path_factory):
    path = tmp_path_factory.mktemp("minimal") / "model"
    return sr_moo.train(CHAIN, out=path, verbose=False, **quick_settings | {"steps": 150})


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.builds(
        Architecture,
        st.lists(st.sampled_from(BLOCK_CONFIGS), min_size=1, max_size=3).map(tuple),
        width=st.sampled_from([4, 6]),
        tail=st.sampled_from(["lean", "paper", "muxout"]),
        frame=FRAMES,
    ),
    st.sampled_from([2, 3, 4]),
)
def test_closed_form_cost_equals_fvcore_and_torch_counts(architecture, scale):
    network = SRNetwork(architecture, scale).requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 12 // scale, 12 // scale))
    assert count_cost(network) == architecture.cost(scale)
    assert counter.get_total_flops() // 2 * 80 * 80 == architecture.cost(scale).multi_adds
    assert Architecture.parse(str(architecture)) == architecture


def test_architecture_text_omits_default_frame_and_symmetry():
    assert str(Architecture.parse("S_4_16_24 frame=full symmetry=1")) == "S_4_16_24 width=32 tail=lean skip=bicubic"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("X_1_4_16", "X_layers_widening_kernel_out"),
        ("L_1_2_16", "kernel must be 1, 3, 5 or 7"),
        ("X_1_1_3_5", "must be even"),
        ("L_1_3_8 frame=minimal entry=8", "entry=8 requires frame=full"),
        ("L_1_3_8 frame=minmal", "Did you mean 'minimal'"),
    ],
)
def test_invalid_architecture_text_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        Architecture.parse(text)


def test_forward_pass_matches_documented_formula():
    network = SRNetwork("X_1_2_3_4 L_1_3_4 width=4 frame=minimal").double()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3)
    image = torch.rand(2, 3, 5, 6, dtype=torch.double)
    (gated,), (single,) = network.blocks
    x = functional.conv2d(functional.pad(image - 0.5, [1] * 4, "replicate"), *network.first.parameters())
    expanded = gated.spread(gated.widen(x))
    gates = functional.rms_norm(expanded[:, 4:].movedim(1, -1), [4], eps=1e-6) + gated.shift
    x = single(x + gated.narrow(expanded[:, :4] * (1 + gates.tanh().movedim(-1, 1)) / 2))
    residual = functional.pixel_shuffle(network.tail[0](x.maximum(0.1 * x)), 2)
    torch.testing.assert_close(network(image), residual + functional.interpolate(image, scale_factor=2, mode="bicubic"))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, len(BLOCK_CONFIGS) - 1), min_size=1, max_size=3), FRAMES, st.data())
def test_cost_constraints_match_closed_form_for_chain_and_every_swap(chain, frame, data):
    space = SearchSpace(BLOCK_CONFIGS, min_active=1, width=4, frame=frame)
    depth = data.draw(st.integers(0, len(chain) - 1))
    cost = space.build_architecture(tuple(chain)).cost(2)
    budget = Budget(space, 2, max_params=cost.params + 1)
    assert budget.cost(tuple(chain)).tolist() == [cost.params, cost.multi_adds]
    swapped_chains = [(*chain[:depth], index, *chain[depth + 1 :]) for index in range(len(BLOCK_CONFIGS))]
    is_feasible = [space.build_architecture(swapped).cost(2).params <= cost.params for swapped in swapped_chains]
    assert (budget.excess_after_swap(tuple(chain), depth) == 0).tolist() == is_feasible


def test_network_trains_tiles_and_exports(trained_model, tmp_path):
    assert trained_model.psnr > trained_model.bicubic_psnr + 1
    network, image = sr_moo.load_model(trained_model.path), make_photo(0, 75, 83)
    assert np.abs(TiledUpscaler(network, 24)(image).astype(int) - TiledUpscaler(network)(image)).max() <= 1
    assert sr_moo.export(trained_model.path, tmp_path / "model.onnx").difference < 1e-5


def test_weight_inheritance_into_deeper_network_preserves_output(trained_model):
    source, deeper = sr_moo.load_model(trained_model.path), SRNetwork(CHAIN.replace("X_2", "X_5"), seed=1)
    inherit_weights(deeper, source)
    image = torch.rand(1, 3, 9, 7)
    torch.testing.assert_close(deeper(image), source(image))


def test_learning_rate_decreases_with_total_step_count(trained_model, quick_settings, tmp_path, monkeypatch):
    recipe = get_retraining_recipes(Architecture.parse(CHAIN))["fast"]
    assert [recipe.adapt_to_steps(steps).shampoo_rate for steps in (100, 3000, 24_000)] == [0.024, 0.024, 0.012]
    monkeypatch.setattr("sr_moo.training.recipes._REFERENCE_STEP_COUNT", 20)
    result = sr_moo.train(init=trained_model.path, out=tmp_path / "m", **quick_settings | {"steps": 10})
    assert read_training_metadata(result.path)["settings"]["recipe shampoo_rate"] == 0.012 / 4


def test_interrupted_training_resumes_to_identical_weights(quick_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("sr_moo.training.retraining.MIN_VALIDATION_INTERVAL", 5)
    expected_path = sr_moo.train(CHAIN, out=tmp_path / "uninterrupted", **quick_settings).path
    compute_multiplier = Recipe.compute_learning_rate_multiplier
    executed_steps = []

    def interrupt_once(recipe, step, steps):
        executed_steps.append(step)
        if len(executed_steps) == 7:
            raise KeyboardInterrupt
        return compute_multiplier(recipe, step, steps)

    monkeypatch.setattr(Recipe, "compute_learning_rate_multiplier", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        sr_moo.train(CHAIN, out=tmp_path / "resumed", **quick_settings)
    resumed_path = sr_moo.train(CHAIN, out=tmp_path / "resumed", **quick_settings).path
    assert executed_steps == [*range(7), *range(5, 12)]
    resumed_weights = sr_moo.load_model(resumed_path).state_dict()
    torch.testing.assert_close(resumed_weights, sr_moo.load_model(expected_path).state_dict(), atol=0, rtol=0)


def compute_preconditioner(factor, step):
    damping = 0.1 / step**2 * np.eye(len(factor))
    return fractional_matrix_power(factor / factor.diagonal().mean() + damping, -0.5)


def test_shampoo_direction_matches_numpy_reference(monkeypatch):
    monkeypatch.setattr(shampoo, "_MAX_BLOCK_SIZE", 4)
    optimizer, rng = shampoo.Shampoo([(3, 8)], [0.5], torch.device("cpu")), np.random.default_rng(0)
    gradients = rng.normal(size=(5, 3, 8)) * [1, 2, 4, 8, 1, 1, 3, 3]
    directions = []
    for step, gradient in enumerate(gradients, 1):
        directions.append(optimizer.compute_direction(torch.tensor(gradient).float().flatten()).view(3, 8).numpy())
        optimizer.update_preconditioners(step)

    for half in (slice(0, 4), slice(4, 8)):
        momentum = row_factor = column_factor = 0
        left, right = np.eye(3), np.eye(4)
        for step, (gradient, direction) in enumerate(zip(gradients[..., half], directions, strict=True), 1):
            momentum = 0.9 * momentum + 0.1 * gradient
            row_factor = 0.98 * row_factor + gradient @ right @ right @ gradient.T
            column_factor = 0.98 * column_factor + gradient.T @ left @ left @ gradient
            whitened = left @ (0.1 * gradient + 0.9 * momentum) @ right
            expected = 0.5 * whitened / np.sqrt((whitened**2).mean())
            np.testing.assert_allclose(direction[:, half], expected, atol=1e-3)
            if step in (1, 2, 4):
                left = compute_preconditioner(row_factor, step)
                right = compute_preconditioner(column_factor, step)


def test_local_loss_is_computed_per_window():
    error = torch.zeros(1, 3, 32, 32)
    error[..., :16, :16] = 0.4
    expected = (0.4 + 3 * 0.001) / 4 + 0.1 * 0.1
    assert reconstruction.compute_local_loss(error, torch.zeros_like(error)).item() == pytest.approx(expected, abs=1e-5)


def test_compiled_training_matches_eager_and_tolerates_broken_compiler(quick_settings, monkeypatch, tmp_path):
    images = TorchEvaluator(**quick_settings).images
    architecture = Architecture.parse("X_2_2_3_6 width=6 frame=minimal")  # a width that the CPU kernels leave to torch
    recipe = replace(get_retraining_recipes(architecture)["paper"], batch=2, patch=8)
    initial_network = SRNetwork(architecture)

    def train_network():
        compiling._compile_forward.cache_clear()
        trainer = loop.Trainer(copy.deepcopy(initial_network), images, recipe, 3, 0)
        trainer.run_until(3)
        return "forward" in vars(trainer._compute_model.blocks[0][0]), trainer.network.state_dict()

    is_eager_compiled, eager_weights = train_network()
    monkeypatch.setitem(compiling._MIN_ACTIVATION_COUNT, "cpu", 0)
    # This compiler reports a version, and fails to build.
    broken_compiler = tmp_path / "g++"
    broken_compiler.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "g++ (GCC) 13.2.0"\n')
    broken_compiler.chmod(0o755)
    with torch._inductor.config.patch({"cpp.cxx": (str(broken_compiler),), "fx_graph_cache": False}):
        is_fallback_compiled, _ = train_network()
    is_compiled, compiled_weights = train_network()
    assert (is_eager_compiled, is_fallback_compiled, is_compiled) == (False, False, True)
    torch.testing.assert_close(compiled_weights, eager_weights, atol=2e-5, rtol=0)


def test_cost_command_reports_total_and_unique_parameters(cli):
    report = json.loads(cli("cost", "L_1_3_8 width=8 frame=minimal symmetry=8", "--json").stdout)
    weights = 9 * (3 * 8 + 8 * 8 + 8 * 12)
    assert (report["params"], report["trainable"]) == (weights + 8 + 8 + 12, weights // 8 + 1 + 1 + 3)
