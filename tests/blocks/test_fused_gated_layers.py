"""The CPU kernels of the gated layers, against torch's autograd in float64."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sr_moo
from sr_moo.blocks.minimal import fused, kernels
from sr_moo.blocks.minimal.config import GatedKind, PooledKind, RecursiveKind
from sr_moo.blocks.registry import get_family
from sr_moo.inference import tiling
from sr_moo.layers import simd
from sr_moo.layers.convolution import use_weight_seed


def use_kernel_threads(thread_count):
    """Set the kernels' threads alone: OpenMP's busy waiting is very slow with more threads than free cores."""
    return mock.patch("torch.get_num_threads", return_value=thread_count)


def build_block(config, in_channels):
    block = get_family(config).build_module(config, in_channels)
    with torch.no_grad():
        for parameter in block.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return block


def compute_output_and_gradients(block, x, output_gradient):
    output = block(x.requires_grad_())
    return output, *torch.autograd.grad(output, [x, *block.parameters()], output_gradient)


def count_kernel_lookups():
    return sum(kernels.compile_forward.cache_info()[:2])


def assert_matches_autograd(config, shape, thread_count=1, is_fused=True):
    with use_weight_seed(0):
        block, x = build_block(config, shape[1]), torch.randn(shape)
        output_gradient = torch.randn(shape[0], config.out, *shape[2:])
    expected = compute_output_and_gradients(copy.deepcopy(block).double(), x.double(), output_gradient.double())
    lookup_count = count_kernel_lookups()
    with fused.use_fused_gated_layers(), use_kernel_threads(thread_count):
        actual = compute_output_and_gradients(block, x, output_gradient)
    assert (count_kernel_lookups() > lookup_count) == is_fused
    for tensor, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(tensor.double(), reference, rtol=0, atol=3e-5 * reference.abs().max().item())


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.sampled_from(
        [GatedKind(2, 4, 3, 16), GatedKind(1, 3, 3, 12), PooledKind(2, 2, 3, 4), RecursiveKind(1, 2, 3, 8, 3)]
    ),
    st.tuples(st.integers(1, 3), st.sampled_from([5, 16]), st.integers(1, 30), st.integers(1, 30)),
    st.integers(1, 2),
)
@example(GatedKind(2, 2, 3, 4), (1, 4, 3, 3 * kernels.CHUNK_SIZE), 1)
@example(GatedKind(3, 2, 3, 4), (1, 4, 90, 101), 2)
@example(GatedKind(3, 2, 3, 4), (2, 4, 3, 4000), 4)
def test_kernels_match_autograd(config, shape, thread_count):
    assert_matches_autograd(config, shape, thread_count)


@pytest.mark.parametrize(("kernel_size", "lane_count"), [(1, 16), (3, 4), (5, 8)])
def test_other_kernel_sizes_and_vector_widths_match_autograd(kernel_size, lane_count, monkeypatch):
    monkeypatch.setattr(simd, "LANE_COUNT", lane_count)
    assert_matches_autograd(GatedKind(2, 3, kernel_size, 4), (2, 4, 19, 23))


@pytest.mark.parametrize("config", [GatedKind(1, 2, 3, 6), GatedKind(1, 1, 3, 4)])
def test_unsupported_channel_counts_use_torch(config):
    assert_matches_autograd(config, (1, config.out, 5, 6), is_fused=False)


def test_non_finite_input_reaches_only_its_own_sample():
    block, x = build_block(GatedKind(2, 2, 3, 8), 8), torch.ones(3, 8, 6, 6)
    x[1, 0, 5, 5] = torch.nan
    with fused.use_fused_gated_layers(), use_kernel_threads(1):
        assert block(x).isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_zero_gates_and_saturated_sigmoids_match_torch():
    block, x = build_block(GatedKind(1, 2, 3, 8), 8), torch.randn(1, 8, 4, 4)
    with torch.no_grad(), use_kernel_threads(1):
        block[0].spread.weight[8:], block[0].spread.bias[8:] = 0, 0
        block[0].shift[:4] = torch.tensor([-1e4, -50, 50, 1e4])
        expected = block(x)
        with fused.use_fused_gated_layers():
            torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_upscaling_a_large_image_uses_the_kernels_and_matches_torch(thread_count, monkeypatch):
    upscaler = tiling.TiledUpscaler(sr_moo.load_model("pico"), tile=128)
    image = np.random.default_rng(0).integers(25_000, 40_000, (130, 120, 3), np.uint16)
    expected, lookup_count = upscaler(image, peak=65535), count_kernel_lookups()
    upscaler(image[:20], peak=65535)
    assert count_kernel_lookups() == lookup_count
    monkeypatch.setattr(tiling, "_MIN_FUSED_MULTI_ADDS", 1)
    with use_kernel_threads(thread_count):
        actual = upscaler(image, peak=65535)
    assert count_kernel_lookups() > lookup_count
    assert abs(actual.astype(int) - expected).max() <= 1
