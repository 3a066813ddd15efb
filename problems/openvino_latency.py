"""Print the latency of an ONNX file in OpenVINO. Usage: python openvino_latency.py MODEL [THREADS]"""

import sys
import timeit

import numpy as np

sys.modules["openvino.tools.ovc"] = None  # this converter, which is not needed, sends telemetry on import

import openvino  # noqa: E402


def measure_in_openvino(model_path, threads=1):
    options = {"INFERENCE_NUM_THREADS": int(threads), "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    model = openvino.Core().compile_model(model_path, "CPU", options)
    request = model.create_infer_request()
    inputs = [np.full(port.shape, 0.5, np.float32) for port in model.inputs]
    return min(timeit.repeat(lambda: request.infer(inputs), number=1, repeat=4))


if __name__ == "__main__":
    print(measure_in_openvino(*sys.argv[1:]))
