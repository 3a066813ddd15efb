import itertools

import numpy as np
import pytest
import torch

from sr_moo import InputError
from sr_moo.exporters.onnx.translation import capture_program, translate_network
from sr_moo.inference.onnx_model import create_onnx_session
from sr_moo.networks import MuxOut, TMuxOut

CASES = [((2, 2), None), ((1, 3), None), ((3, 2), [(5, 0, 3, 1, 2, 4), (0, 1, 2, 3, 5, 4)]), ((1, 1), None)]
parametrize_cases = pytest.mark.parametrize(("factors", "permutations"), CASES)
parametrize_layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def make_random_tensor(*shape):
    return torch.rand(shape, dtype=torch.double, generator=torch.Generator().manual_seed(sum(shape)))


def upsample_phase(image, phase, my, mx):
    """Apply the paper's U_p: zero-insertion upsampling onto `phase`."""
    impulse = np.zeros((my, mx))
    impulse.flat[phase] = 1
    return np.kron(image, impulse)


@parametrize_cases
@parametrize_layouts
def test_muxout_is_sum_of_upsampled_channels(factors, permutations, layout):
    phases = factors[0] * factors[1]
    x = make_random_tensor(2, 2 * phases, 3, 5)
    effective_permutations = permutations or [[(p + k) % phases for p in range(phases)] for k in range(phases)]
    expected = [
        [
            sum(upsample_phase(image[group * phases + permutation[p]], p, *factors) for p in range(phases))
            for group, permutation in itertools.product(range(2), effective_permutations)
        ]
        for image in x.numpy()
    ]
    np.testing.assert_array_equal(MuxOut(factors, permutations)(x.contiguous(memory_format=layout)), expected)


@parametrize_cases
@parametrize_layouts
def test_tmuxout_is_adjoint_and_gradient_of_muxout(factors, permutations, layout):
    x = make_random_tensor(2, 2 * factors[0] * factors[1], 3, 5).contiguous(memory_format=layout).requires_grad_()
    output = MuxOut(factors, permutations)(x)
    y = make_random_tensor(*output.shape).contiguous(memory_format=layout)
    adjoint = TMuxOut(factors, permutations)(y)
    torch.testing.assert_close((output * y).sum(), (x * adjoint).sum())
    torch.testing.assert_close(torch.autograd.grad(output, x, y)[0], adjoint)


@pytest.mark.parametrize("factor", [2, 3])
def test_identity_permutation_is_pixel_shuffle_and_circular_set_is_invertible(factor):
    x, factors, identity = make_random_tensor(1, 2 * factor**2, 4, 3), (factor, factor), [range(factor**2)]
    assert torch.equal(MuxOut(factors, identity)(x), torch.pixel_shuffle(x, factor))
    assert torch.equal(TMuxOut(factors, identity)(torch.pixel_shuffle(x, factor)), x)
    torch.testing.assert_close(TMuxOut(factors)(MuxOut(factors)(x)), factor**2 * x)


@parametrize_layouts
def test_layers_export_to_onnx_with_dynamic_shapes(layout):
    layers = torch.nn.Sequential(MuxOut((3, 2)), TMuxOut((1, 2))).eval()
    example = torch.zeros(2, 6, 4, 3).contiguous(memory_format=layout)
    session = create_onnx_session(
        translate_network(capture_program(layers, (example,), dynamic=True)).SerializeToString()
    )
    x = make_random_tensor(3, 6, 5, 7).float()
    np.testing.assert_allclose(session.run(None, {"image": x.numpy()})[0], layers(x), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MuxOut(2), "factors must be a pair of integers"),
        (lambda: MuxOut((2, 0)), r"factors\[1\] must be an integer from 1 to 16, got 0"),
        (lambda: MuxOut((1, 2), [(0, 0)]), "permutations of"),
        (lambda: MuxOut((2, 2))(torch.zeros(1, 6, 2, 2)), "a multiple of 4"),
        (lambda: TMuxOut((2, 2))(torch.zeros(1, 4, 3, 2)), "divisible by its factors"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
