"""Emulation of float16 rounding and overflow on a CPU, where ONNX Runtime keeps float16 tensors in float32."""

import copy
from typing import TYPE_CHECKING

import numpy as np

from sr_moo.data.graphics import render_graphics
from sr_moo.exporters.onnx.translation import build_onnx_feed
from sr_moo.inference.noise import sample_noise_inputs
from sr_moo.inference.onnx_model import create_onnx_session
from sr_moo.inference.receptive_field import TileableModel
from sr_moo.inference.tiling import convert_to_inputs
from sr_moo.utils.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_MEAN_LEVELS = 1
_GRAPHICS_COUNT = 32
_GRAPHICS_SIDE = 64
_HINT = "Nothing was written. Export this model with precision fp32."


def emulate_fp16(model: ModelProto) -> ModelProto:
    """Return a copy of `model` whose nodes compute in float32 and round each float16 output, as a GPU's do."""
    from onnx import TensorProto, helper
    from onnx.shape_inference import infer_shapes

    emulated = copy.deepcopy(model)
    graph = emulated.graph
    del graph.value_info[:]
    inferred = infer_shapes(emulated).graph
    fp16_names = {
        value.name for value in inferred.value_info if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    fp16_names |= {tensor.name for tensor in inferred.initializer if tensor.data_type == TensorProto.FLOAT16}
    del graph.node[:]
    for node_index, node in enumerate(inferred.node):
        input_casts, output_casts = [], []
        for index, name in enumerate(node.input):
            if name in fp16_names:
                node.input[index] = f"{name}.fp32.{node_index}.{index}"
                input_casts.append(helper.make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
        for index, name in enumerate(node.output):
            if name in fp16_names and node.op_type != "Cast":
                node.output[index] = f"{name}.unrounded"
                output_casts.append(helper.make_node("Cast", [node.output[index]], [name], to=TensorProto.FLOAT16))
        graph.node.extend([*input_casts, node, *output_casts])
    return emulated


def check_fp16_on_graphics(model: TileableModel, fp32_graph: ModelProto, fp16_graph: ModelProto) -> float:
    """Return the largest difference between the images of two graphs of `model`, in 8-bit levels.

    Saturated text and patterns give far larger activations than photographs. Raise InputError if `fp16_graph`
    overflows on one, or differs by more than MAX_MEAN_LEVELS on average.
    """
    sessions = [
        create_onnx_session(graph.SerializeToString(), threads=1) for graph in (fp32_graph, emulate_fp16(fp16_graph))
    ]
    noise = sample_noise_inputs(model, 0, 0, 0, _GRAPHICS_SIDE, _GRAPHICS_SIDE)
    differences = []
    for seed in range(_GRAPHICS_COUNT):
        for image in convert_to_inputs(render_graphics(seed, _GRAPHICS_SIDE), 255, model):
            expected, actual = (session.run(None, build_onnx_feed([image, *noise]))[0] for session in sessions)
            if not np.isfinite(actual).all():
                raise InputError(
                    f"The model overflows in float16: {1 - np.isfinite(actual).mean():.2%} of its output for an image "
                    f"of saturated text or patterns is not finite. {_HINT}"
                )
            differences.append(255 * np.abs(actual.clip(0, 1) - expected.clip(0, 1)))
    mean_levels = max(difference.mean() for difference in differences)
    if mean_levels > MAX_MEAN_LEVELS:
        raise InputError(
            f"The model's float16 output differs from float32 by a mean of {mean_levels:.1f} 8-bit levels on an image "
            f"of saturated text or patterns. Expected at most {MAX_MEAN_LEVELS}. {_HINT}"
        )
    return float(np.max(differences))
