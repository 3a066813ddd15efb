"""The optimized training step against reference implementations. CUDA graphs are simulated on the CPU."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from custom_losses import UNCAPTURABLE_LOSSES
from grouping_evaluator import GroupingEvaluator
from helpers import FakeEvaluator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from sr_moo import Architecture, TorchEvaluator
from sr_moo.blocks.minimal.module import apply_layers
from sr_moo.evaluation import Request
from sr_moo.layers import feature_buffer
from sr_moo.networks import SRNetwork
from sr_moo.training import cuda_graphs, loop
from sr_moo.training.optimizers.flat_optimizer import FlatOptimizer
from sr_moo.training.patches import PatchLoader
from sr_moo.training.range_penalty import FULL_TRAINING_INTERVAL
from sr_moo.workers.runner import EvaluationRunner

ARCHITECTURE = "S_3_8_8 C_2_8_12_2 G_4_8_8 R_2_8_8 width=8"
SMALL_ARCHITECTURE = "L_1_3_8 L_1_1_8 width=8 frame=minimal"


@pytest.fixture(scope="module")
def evaluator(quick_settings):
    return TorchEvaluator(**quick_settings)


def apply_reference_muon(kernel, momentum, learning_rate, weight_decay):
    x = (kernel.grad + 0.9 * momentum.mul_(0.9).add_(kernel.grad)).flatten(1)
    x /= x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    kernel.data -= learning_rate * (weight_decay * kernel.data + 0.4 * max(x.shape) ** 0.5 * x.reshape(kernel.shape))


@pytest.mark.parametrize("muon_rate", [None, 3e-3])
def test_trainer_matches_reference_adam_and_muon(evaluator, muon_rate):
    recipe = replace(evaluator.recipe, bfloat16=False, loss="l1", muon_rate=muon_rate, muon_decay=0.5)
    network = SRNetwork(ARCHITECTURE)
    reference, initial = copy.deepcopy(network).double(), copy.deepcopy(network)
    loop.Trainer(network, evaluator.images, recipe, 40, 0).run_until(3)

    adam_kernels = {reference.first.weight, reference.tail[0].weight}
    momenta = {
        p: torch.zeros_like(p) for p in reference.parameters() if muon_rate and p.ndim == 4 and p not in adam_kernels
    }
    adam = torch.optim.Adam([p for p in reference.parameters() if p not in momenta], betas=(0.9, recipe.beta2))
    for step in range(3):
        lr, hr = PatchLoader(evaluator.images, recipe, 0, torch.device("cpu"))[step]
        reference.zero_grad()
        (reference(lr.double()) - hr).abs().mean().backward()
        adam.param_groups[0]["lr"] = recipe.rate * recipe.compute_learning_rate_multiplier(step, 40)
        adam.step()
        for kernel, momentum in momenta.items():
            apply_reference_muon(
                kernel, momentum, muon_rate * recipe.compute_learning_rate_multiplier(step, 40), recipe.muon_decay
            )
    for actual, expected, start in zip(network.parameters(), reference.parameters(), initial.parameters(), strict=True):
        assert actual.dist(expected) <= 0.02 * start.dist(expected)


def test_block_diagonal_conv_matches_grouped_conv(monkeypatch):
    reference = SRNetwork("G_6_8_12 G_4_12_8 R_2_8_8 width=8").double()
    block_diagonal = copy.deepcopy(reference)
    block_diagonal.use_fast_gradients()
    monkeypatch.setattr(feature_buffer, "has_slow_grouped_conv", lambda device: True)
    monkeypatch.setattr(block_diagonal.blocks[0].layers[5].conv, "forward", None)  # the grouped form must not run
    image = torch.rand(2, 3, 7, 9, dtype=torch.double, generator=torch.Generator().manual_seed(0))

    def compute_output_and_gradients(network):
        output = network(image)
        return output, torch.autograd.grad(output.square().sum(), list(network.parameters()))

    torch.testing.assert_close(compute_output_and_gradients(block_diagonal), compute_output_and_gradients(reference))


@pytest.mark.parametrize("frame", ["", "tail=paper"])
def test_parameters_with_sizes_divisible_by_8_are_16_byte_aligned(evaluator, frame):
    optimizer = FlatOptimizer(SRNetwork(f"S_2_16_16 G_4_16_24 {frame}", 3), evaluator.recipe)
    clone, _ = optimizer.clone_network(torch.bfloat16)
    assert all(parameter.data_ptr() % 16 == 0 for parameter in clone.parameters() if parameter.numel() % 8 == 0)


class FakeCudaGraph(TorchDispatchMode):
    """A simulated CUDA graph: it replays the same operators on the same memory, without the Python between them."""

    def __init__(self, function, device):
        super().__init__()
        self.calls, self.overwritten = [], []
        with self:
            function()
        for tensor, before in reversed(self.overwritten):  # a real capture executes nothing
            tensor.data.copy_(before)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        arguments_by_name = (
            dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        )
        for argument in operator._schema.arguments:
            if argument.is_write:
                self.overwritten += [
                    (tensor, tensor.clone()) for tensor in tree_leaves(arguments_by_name[argument.name])
                ]
        result = operator(*args, **kwargs)
        self.calls.append((operator, *tree_map(lambda x: x.data if torch.is_tensor(x) else x, (args, kwargs, result))))
        return result

    def __call__(self):
        for operator, args, kwargs, result in self.calls:
            replayed = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(replayed), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def run_trainer(evaluator, steps=24, architecture=ARCHITECTURE, **recipe_overrides):
    recipe = replace(evaluator.recipe, bfloat16=False, **recipe_overrides)
    trainer = loop.Trainer(
        SRNetwork(architecture),
        evaluator.images,
        recipe,
        steps,
        0,
        joint_loss=True,
        use_ema=True,
        penalty_interval=FULL_TRAINING_INTERVAL,
    )
    trainer.run_until(steps)
    return trainer


@pytest.fixture(scope="module")
def eager(evaluator):
    return run_trainer(evaluator)


@pytest.fixture
def enable_graphs(monkeypatch):
    def enable(capture=FakeCudaGraph):
        monkeypatch.setattr(cuda_graphs, "is_cuda_graph_supported", lambda device: True)
        monkeypatch.setattr(cuda_graphs, "capture_graph", capture)

    return enable


def test_graphed_step_matches_eager_step(evaluator, eager, enable_graphs, monkeypatch, caplog):
    calls = []
    enable_graphs()
    take_step = loop.Trainer._take_step
    monkeypatch.setattr(loop.Trainer, "_take_step", lambda *args: calls.append(1) or take_step(*args))
    graphed = run_trainer(evaluator)
    assert graphed.graph.is_verified and not caplog.records
    assert len(calls) == 2 * 5  # with and without the joint loss: 2 warm-up calls, 1 capture, 2 verifications
    torch.testing.assert_close(graphed.get_state(), eager.get_state())


@pytest.mark.parametrize("shampoo_rate", [None, 0.02])
def test_graphed_step_preserves_weight_tying_and_uses_updated_preconditioners(
    evaluator, enable_graphs, caplog, shampoo_rate, monkeypatch
):
    # A GPU computes gated layers with torch's operators, which are all that the simulated graph records.
    monkeypatch.setattr("sr_moo.blocks.minimal.fused._apply_fused_layers", apply_layers)

    def run_equivariant_trainer():
        network = SRNetwork("X_1_2_3_8 L_1_3_16 L_1_1_8 width=8 frame=minimal symmetry=8")
        recipe = replace(evaluator.recipe, bfloat16=False, shampoo_rate=shampoo_rate)
        trainer = loop.Trainer(network, evaluator.images, recipe, 18, 0, joint_loss=True)
        trainer.run_until(18)
        return trainer

    eager = run_equivariant_trainer()
    enable_graphs()
    graphed = run_equivariant_trainer()
    assert graphed.graph.is_verified and not caplog.records
    torch.testing.assert_close(graphed.get_state(), eager.get_state())


@pytest.mark.parametrize("loss", ["ssim", "fourier", nn.SmoothL1Loss(beta=0.01)], ids=str)
def test_loss_runs_in_cuda_graph(loss, evaluator, enable_graphs, caplog):
    loss = evaluator.recipe.with_loss(loss, 3, 2).loss
    eager = run_trainer(evaluator, 15, SMALL_ARCHITECTURE, loss=loss)
    enable_graphs()
    graphed = run_trainer(evaluator, 15, SMALL_ARCHITECTURE, loss=loss)
    assert graphed.graph.is_verified and not caplog.records
    torch.testing.assert_close(graphed.get_state(), eager.get_state())


@pytest.mark.parametrize("loss", UNCAPTURABLE_LOSSES.values(), ids=UNCAPTURABLE_LOSSES)
def test_uncapturable_loss_trains_eagerly_to_the_same_weights(loss, evaluator, enable_graphs):
    loss = evaluator.recipe.with_loss(loss, 3, 2).loss
    eager = run_trainer(evaluator, 9, SMALL_ARCHITECTURE, loss=loss)
    enable_graphs()
    trainer = run_trainer(evaluator, 9, SMALL_ARCHITECTURE, loss=loss)
    assert trainer.graph is None or trainer.graph._replay is None
    torch.testing.assert_close(trainer.get_state(), eager.get_state(), rtol=0, atol=0)


def fail_capture(function, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_without_last_operators(function, device):
    graph = FakeCudaGraph(function, device)
    del graph.calls[-3:]
    return graph


@pytest.mark.parametrize("capture", [fail_capture, capture_without_last_operators])
def test_failed_or_mismatched_graph_falls_back_to_eager(evaluator, eager, enable_graphs, caplog, capture):
    enable_graphs(capture)
    fallback = run_trainer(evaluator)
    assert not fallback.graph.is_verified and "CUDA graph" in caplog.text
    torch.testing.assert_close(fallback.get_state(), eager.get_state())


def test_out_of_memory_during_capture_fails_candidate(evaluator, enable_graphs):
    enable_graphs(lambda function, device: torch.empty(2**60))
    assert evaluator.evaluate(Request(Architecture.parse(ARCHITECTURE), 9, 0)).failure == "out of memory"


def test_finished_trainer_is_freed_without_garbage_collector(evaluator, enable_graphs):
    enable_graphs()
    gc.disable()
    try:
        graph = weakref.ref(run_trainer(evaluator, 18, SMALL_ARCHITECTURE).graph)
        assert graph() is None
    finally:
        gc.enable()


def test_group_results_match_single_results(evaluator, monkeypatch):
    requests = [
        Request(Architecture.parse(text), steps, 0)
        for text, steps in ((ARCHITECTURE, 9), ("S_1_8_8", 3), (ARCHITECTURE, 5))
    ]
    expected = list(map(evaluator.evaluate, requests))
    assert evaluator.evaluate_group(requests) == expected
    monkeypatch.setattr(
        type(evaluator.recipe),
        "compute_learning_rate_multiplier",
        lambda _, step, steps: float("nan") if steps == 3 else 1,
    )
    assert [evaluation.failure for evaluation in evaluator.evaluate_group(requests)] == [None, "diverged", None]


def test_workers_take_groups_and_retry_failed_group_individually():
    networks = [Architecture.parse(f"S_{layers}_8_8") for layers in range(1, 10)]
    runner = EvaluationRunner(GroupingEvaluator(), workers=2)
    results = runner.evaluate(networks)
    runner.dispatcher.close()
    expected = EvaluationRunner(FakeEvaluator()).evaluate(networks)
    assert [evaluation.psnr for evaluation in results] == [evaluation.psnr for evaluation in expected]
    assert [evaluation.cause for evaluation in results] == ["one of 3", "one of 3", None] * 3
