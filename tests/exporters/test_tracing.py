"""The symbolic tracer on single operators, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from sr_moo.exporters.onnx.tracing import trace_module
from sr_moo.inference.onnx_model import create_onnx_session


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def accumulate_in_place(x):
    total = alias = 2 * x
    total += x
    total *= x
    total -= 1
    total /= 3
    return alias


def write_through_view(x):
    y = 2 * x
    y[:, :2].relu_()
    return y


def write_to_viewed_tensor(x):
    y = 2 * x
    view = y.chunk(2, 1)[0]
    y.relu_()
    return view


def gate_by_border_pixels(x):
    for gate in x[:, :, :1], x[:, :, :, -1:], x.narrow(0, 0, 1):
        gate = gate.sigmoid()
        x = x + (x.tanh() * gate).tanh() * gate.tanh().sigmoid()
    return x


SUPPORTED = {
    "arithmetic": lambda x: (1 - x) / (2 + x.abs()) - 3 / (x * x + 1).sqrt() + -x,
    "constant operand first": lambda x: torch.arange(6.0).view(6, 1, 1) - x,
    "in place": accumulate_in_place,
    "activations": nn.Sequential(nn.SiLU(), nn.GELU(), nn.PReLU(6), nn.LeakyReLU(0.3, inplace=True), nn.Tanh()),
    "strided convolution": nn.Conv2d(6, 4, (3, 1), stride=(2, 1), padding=(1, 0), groups=2),
    "dilated convolution": nn.Conv2d(6, 4, 3, padding=2, dilation=2, padding_mode="reflect", bias=False),
    "average pooling": nn.AvgPool2d(3, 2, 1),
    "max pooling": nn.MaxPool2d(3, 1, 1),
    "channel attention": lambda x: x * functional.adaptive_avg_pool2d(x, 1).sigmoid(),
    "means": lambda x: x.mean((-2, -1), keepdim=True) * x.mean(1, True),
    "uneven chunks": lambda x: torch.cat(x.chunk(4, 1)[::-1], dim=1),
    "split": lambda x: torch.cat(x.split([1, 5], 1)[::-1], 1),
    "slices": lambda x: x[:, 1::2, :4, -3:],
    "broadcast slices": gate_by_border_pixels,
    "asymmetric padding": lambda x: functional.pad(x, (1, 2, 3, 0, 0, -2)),
    "nearest": nn.Upsample(scale_factor=3),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "expand": lambda x: torch.cat([torch.ones(1, 6, 1, 1).expand_as(x), x], 1),
}
UNSUPPORTED = {
    "size arithmetic": lambda x: x[:, :, : x.shape[2] // 2],
    "size comparison": lambda x: x + 1 if x.shape[2] == 7 else x + 2,
    "value comparison": lambda x: x + 1 if x.mean((0, 1, 2, 3), True) else x + 2,
    "write through a view": write_through_view,
    "write to a viewed tensor": write_to_viewed_tensor,
    "write to a constant": lambda x: torch.zeros(1, 6, 1, 1).add_(x),
    "unknown keyword": lambda x: torch.add(x, x, alpha=2),
    "aligned corners": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    "fractional resize": nn.Upsample(scale_factor=1.5),
    "padding value": lambda x: functional.pad(x, (1, 1), value=2),
    "mean without keepdim": lambda x: x.mean(1),
    "pooling of a static axis": lambda x: x * functional.avg_pool2d(x.mean(3, True), (3, 1), 1, (1, 0)),
    "half precision": lambda x: x.to(torch.float16) + 1,
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_traced_operator_matches_pytorch_at_any_size(name):
    module = Function(SUPPORTED[name]).eval()
    graph = trace_module(module, {"x": 6}, "y")
    onnx.checker.check_model(graph, full_check=True)
    session = create_onnx_session(graph.SerializeToString(), threads=1)
    for batch_size, height, width in (1, 7, 10), (2, 12, 5):
        x = torch.randn(batch_size, 6, height, width, generator=torch.Generator().manual_seed(0))
        np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], module(x).detach(), atol=1e-5, strict=True)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_tracer_raises_instead_of_writing_a_wrong_graph(name):
    with pytest.raises((NotImplementedError, TypeError)):
        trace_module(Function(UNSUPPORTED[name]), {"x": 6}, "y")
    assert not torch.compiler.is_exporting()
