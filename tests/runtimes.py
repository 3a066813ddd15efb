"""ONNX file loaders for each deployment runtime. A loader returns a function from NCHW input arrays to the output."""

import subprocess
import sys

import cv2
import ncnn
import numpy as np
import onnxruntime
import pnnx

from sr_moo.exporters.onnx.translation import INPUT_NAMES

# `import openvino` imports this converter if it can, and the converter sends a telemetry event on import.
sys.modules["openvino.tools.ovc"] = None

import openvino  # noqa: E402

PNNX_TRACE_SIZES = (64, 96), (43, 77)  # two sizes make pnnx keep the height and the width dynamic


def load_in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda *inputs: session.run(None, dict(zip(INPUT_NAMES, inputs, strict=False)))[0]


def load_in_opencv(path):
    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(str(path))

    def run_network(*inputs):
        for name, array in zip(INPUT_NAMES, inputs, strict=False):
            network.setInput(array, name)
        return network.forward().copy()

    return run_network


def load_in_openvino(path):
    # Without the hint, OpenVINO computes in bfloat16 or float16 on processors that support them.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    network = openvino.Core().compile_model(path, "CPU", options)
    return lambda *inputs: network(list(inputs))[0]


def convert_with_pnnx(path):
    shapes = [value.shape for value in onnxruntime.InferenceSession(path).get_inputs()]
    arguments = []
    if isinstance(shapes[0][2], str):
        for option, (height, width) in zip(("inputshape", "inputshape2"), PNNX_TRACE_SIZES, strict=True):
            arguments.append(f"{option}=" + ",".join(f"[1,{shape[1]},{height},{width}]" for shape in shapes))
    command = [pnnx.EXEC_PATH, path.name, *arguments, "fp16=0"]
    subprocess.run(command, cwd=path.parent, capture_output=True, check=True, timeout=300)
    return path.with_suffix(".ncnn.param"), path.with_suffix(".ncnn.bin")


def load_in_ncnn(path):
    graph_path, weights_path = convert_with_pnnx(path)
    network = ncnn.Net()
    network.opt.num_threads = 1
    network.opt.use_vulkan_compute = False
    network.opt.use_fp16_storage = network.opt.use_fp16_arithmetic = network.opt.use_bf16_storage = False
    assert network.load_param(str(graph_path)) == 0, graph_path.read_text()
    assert network.load_model(str(weights_path)) == 0

    def run_network(*inputs):
        with network.create_extractor() as extractor:
            for index, (array,) in enumerate(inputs):
                extractor.input(f"in{index}", ncnn.Mat(array).clone())
            status, output = extractor.extract("out0")
            assert status == 0
            return np.array(output)[None]

    return run_network


LOADERS = {
    "onnxruntime": load_in_onnxruntime,
    "opencv": load_in_opencv,
    "openvino": load_in_openvino,
    "ncnn": load_in_ncnn,
}
