"""Quantization-aware training (QAT): a fake-quantized student is fine-tuned to match its float32 teacher."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from sr_moo.exporters.onnx.quantization import MAX_QUANTIZED_WEIGHT, ActivationRanges
from sr_moo.inference.inference_model import InferenceModel

if TYPE_CHECKING:
    from onnx import NodeProto

STEP_COUNT = 400
_BATCH_SIZE = 4
_PATCH_SIZE = 32
_WEIGHT_LEARNING_RATE = 1e-4
_RANGE_LEARNING_RATE = 2e-2


class _WeightFakeQuantizer(nn.Module):
    """Symmetric per-channel fake quantization of a convolution's weight, with the scales that ONNX Runtime uses."""

    def forward(self, weight: Tensor) -> Tensor:
        scales = weight.detach().abs().amax((1, 2, 3)).clamp_min(1e-12) / MAX_QUANTIZED_WEIGHT
        zero_points = torch.zeros_like(scales, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(
            weight, scales, zero_points, axis=0, quant_min=-MAX_QUANTIZED_WEIGHT, quant_max=MAX_QUANTIZED_WEIGHT
        )


class _ActivationFakeQuantizer(nn.Module):
    """Fake quantization to 256 levels with a learnable clipping range, which is centered on 0 if `symmetric`.

    With gradients disabled it is a min-max observer. The range is the observed one times learned factors.
    """

    def __init__(self, symmetric: bool) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.observed_range = torch.tensor([0, 1e-6])
        self.log_factors = nn.Parameter(torch.zeros(2))

    def compute_range(self) -> Tensor:
        if self.symmetric:
            return torch.tensor([-1, 1]) * self.observed_range.abs().max() * self.log_factors[0].exp()
        return self.observed_range * self.log_factors.exp()

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            minimum, maximum = self.observed_range
            self.observed_range = torch.stack([minimum.minimum(x.min()), maximum.maximum(x.max())])
            return x
        minimum, maximum = self.compute_range()
        scale = (maximum - minimum) / 255
        return _round_straight_through(x.clamp(minimum, maximum) / scale) * scale


def _round_straight_through(x: Tensor) -> Tensor:
    """Round `x` with the straight-through estimator (STE), whose gradient is that of the identity."""
    return x + (x.round() - x).detach()


def _attach_fake_quantizers(
    conv: nn.Module, nodes: Sequence[NodeProto], quantizers: Mapping[str, nn.Module]
) -> list[RemovableHandle]:
    """Attach the `quantizers` of `nodes`, which are the calls of `conv` in one pass. A recursive block has several."""
    input_quantizers = cycle([quantizers[node.input[0]] for node in nodes])
    output_quantizers = cycle([quantizers[node.output[0]] for node in nodes])
    parametrize.register_parametrization(conv, "weight", _WeightFakeQuantizer())
    return [
        conv.register_forward_pre_hook(lambda _, inputs: next(input_quantizers)(*inputs)),
        conv.register_forward_hook(lambda _, inputs, output: next(output_quantizers)(output)),
    ]


def _sample_batch(calibration_inputs: Sequence[Sequence[Tensor]], generator: torch.Generator) -> list[Tensor]:
    """Return one (_BATCH_SIZE, C, size, size) tensor of random patches for each input of the model."""
    patch_size = min(_PATCH_SIZE, *(min(inputs[0].shape[2:]) for inputs in calibration_inputs))

    def sample_index(count: int) -> int:
        return int(torch.randint(count, (), generator=generator))

    patches = []
    for _ in range(_BATCH_SIZE):
        inputs = calibration_inputs[sample_index(len(calibration_inputs))]
        top, left = (sample_index(length - patch_size + 1) for length in inputs[0].shape[2:])
        patches.append([tensor[:, :, top : top + patch_size, left : left + patch_size] for tensor in inputs])
    return [torch.cat(tensors) for tensors in zip(*patches, strict=True)]


def fine_tune_for_int8(
    teacher: InferenceModel,
    int8_nodes: Iterable[NodeProto],
    calibration_inputs: Sequence[Sequence[Tensor]],
    symmetric: bool = False,
) -> tuple[InferenceModel, ActivationRanges]:
    """Return a copy of `teacher` after QAT of the convolutions in `int8_nodes`, and their learned activation ranges.

    `calibration_inputs` has the model's (1, C, H, W) inputs for each image.
    """
    student = copy.deepcopy(teacher).requires_grad_(False)
    convs_by_weight_name = {
        f"{name}.weight": module for name, module in student.named_modules() if isinstance(module, nn.Conv2d)
    }
    conv_nodes = [node for node in int8_nodes if node.op_type == "Conv" and node.input[1] in convs_by_weight_name]
    nodes_by_conv: dict[nn.Conv2d, list[NodeProto]] = {}
    for node in conv_nodes:
        nodes_by_conv.setdefault(convs_by_weight_name[node.input[1]], []).append(node)
    activation_names = [name for node in conv_nodes for name in (node.input[0], node.output[0])]
    quantizers = {name: _ActivationFakeQuantizer(symmetric) for name in activation_names}
    hooks = []
    for conv, nodes in nodes_by_conv.items():
        conv.requires_grad_()
        hooks += _attach_fake_quantizers(conv, nodes, quantizers)
    with torch.no_grad():  # the quantizers observe the ranges
        for inputs in calibration_inputs:
            student(*inputs)

    weights = [parameter for conv in nodes_by_conv for parameter in conv.parameters()]
    range_factors = [quantizer.log_factors for quantizer in quantizers.values()]
    optimizer = torch.optim.Adam(weights, _WEIGHT_LEARNING_RATE, eps=1e-12)
    optimizer.add_param_group({"params": range_factors, "lr": _RANGE_LEARNING_RATE})
    _distill(teacher, student, optimizer, calibration_inputs)

    for hook in hooks:
        hook.remove()
    for conv in nodes_by_conv:
        parametrize.remove_parametrizations(conv, "weight")
    return student, {name: tuple(quantizer.compute_range().tolist()) for name, quantizer in quantizers.items()}


def _distill(
    teacher: nn.Module,
    student: nn.Module,
    optimizer: torch.optim.Optimizer,
    calibration_inputs: Sequence[Sequence[Tensor]],
) -> None:
    # Cosine annealing ends at a learning rate of zero, so the weights settle on their quantization levels.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEP_COUNT):
        inputs = _sample_batch(calibration_inputs, generator)
        with torch.no_grad():
            target = teacher(*inputs)
        with torch.enable_grad():
            functional.mse_loss(student(*inputs), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
