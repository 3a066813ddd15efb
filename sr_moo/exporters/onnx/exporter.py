"""The ONNX exporter, which verifies each graph in ONNX Runtime against PyTorch."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from sr_moo.exporters.base import ExportOptions, ExportResult
from sr_moo.exporters.onnx.calibration import CalibrationDataset
from sr_moo.exporters.onnx.conv_roles import find_conv_roles
from sr_moo.exporters.onnx.fp16_emulation import check_fp16_on_graphics, emulate_fp16
from sr_moo.exporters.onnx.latency import measure_720p_latencies
from sr_moo.exporters.onnx.quantization import convert_to_fp16, list_int8_nodes, quantize_to_int8, validate_precision
from sr_moo.exporters.onnx.quantization_aware_training import fine_tune_for_int8
from sr_moo.exporters.onnx.translation import build_onnx_feed, build_onnx_graph, set_static_shapes
from sr_moo.inference.inference_model import InferenceModel
from sr_moo.inference.onnx_model import METADATA_KEY, OnnxMetadata, OnnxModel, create_onnx_session
from sr_moo.networks import Network
from sr_moo.networks.devices import use_deterministic_inference
from sr_moo.utils.errors import InputError, RunError, import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)

MAX_DIFFERENCE = 1e-4
MAX_CALIBRATION_LOSS_DB = 0.1  # a larger loss of PSNR starts quantization-aware training
# Batch size, height and width.
_VERIFIED_SHAPES = ((1, 32, 48), (2, 41, 37))
_SINGLE_ROW_SHAPE = (1, 1, 5)  # which a custom block need not accept, and the graph of a plain network does not


class OnnxExporter:
    """The `Exporter` of ONNX files in float32, float16 or int8."""

    def validate_options(self, options: ExportOptions) -> None:
        precision = validate_precision(options.precision)
        if options.calibration_directory is not None and precision == "fp32":
            raise InputError("calibrate needs precision int8 or fp16, got fp32. Choose one of them, or omit calibrate.")
        if options.symmetric and precision != "int8":
            raise InputError(f"symmetric needs precision int8, got {precision}. Choose int8, or omit symmetric.")
        import_extra("onnxruntime", "onnx")

    def serialize_network(self, network: Network, options: ExportOptions) -> tuple[bytes, ExportResult]:
        dataset = None
        if options.precision != "fp32":
            dataset = CalibrationDataset(options.calibration_directory, network.trained_for)
        try:
            return _convert_network(network, options, dataset)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise RunError(f"This network cannot run as ONNX, and nothing was written: {str(error)[:500]}") from error


def _convert_network(
    network: Network, options: ExportOptions, dataset: CalibrationDataset | None
) -> tuple[bytes, ExportResult]:
    model = InferenceModel(network)
    metadata = _build_metadata(network, model, options.precision)
    fp32_graph = build_onnx_graph(model)
    _set_metadata(fp32_graph, metadata)
    result = ExportResult(_verify_graph(fp32_graph, model))
    graphs = [fp32_graph]
    if dataset is not None:
        reducer = _PrecisionReducer(model, metadata, dataset)
        if options.precision == "fp16":
            reduced_graph, result = reducer.convert_to_fp16(fp32_graph, result)
        else:
            reduced_graph, result = reducer.quantize_to_int8(fp32_graph, result, options.symmetric)
        graphs.append(reduced_graph)
    if options.input_size is not None:
        graphs = [set_static_shapes(graph, *options.input_size, network.scale) for graph in graphs]
    contents = [graph.SerializeToString() for graph in graphs]
    onnx_models = [OnnxModel(content) for content in contents]  # loading runs each graph once, at its input size
    if dataset is not None:
        fp32_seconds, seconds = measure_720p_latencies(*onnx_models)
        result = replace(result, seconds=seconds, fp32_seconds=fp32_seconds)
    return contents[-1], result


def _build_metadata(network: Network, model: InferenceModel, precision: str) -> OnnxMetadata:
    return OnnxMetadata(
        architecture=str(network.architecture),
        precision=precision,
        cost=network.architecture.cost(network.scale),
        trainable=network.architecture.trainable(network.scale),
        peak=model.peak,
        grid=model.grid,
        overlap=model.overlap,
        margin=model.margin,
        is_plain=model.is_plain,
    )


def _set_metadata(graph: ModelProto, metadata: OnnxMetadata) -> None:
    del graph.metadata_props[:]
    graph.metadata_props.add(key=METADATA_KEY, value=metadata.model_dump_json())


def _verify_graph(graph: ModelProto, model: InferenceModel) -> float:
    """Return the largest difference between `graph` and `model` on random inputs, or raise `RunError`."""
    session = create_onnx_session(graph.SerializeToString())
    generator = torch.Generator().manual_seed(0)
    shapes = list(_VERIFIED_SHAPES)
    if not (model.has_custom_blocks or model.is_plain):
        shapes.append(_SINGLE_ROW_SHAPE)
    differences = []
    for batch_size, height, width in shapes:
        inputs = [
            torch.rand(batch_size, *tensor.shape[1:], generator=generator)
            for tensor in model.blank_inputs(height, width)
        ]
        with use_deterministic_inference():
            expected = model(*inputs).numpy()
        actual = session.run(None, build_onnx_feed(inputs))[0]
        # Random inputs can give outputs far outside 0..1, whose rounding errors are proportional to their range.
        differences.append(np.abs(actual - expected).max() / max(np.ptp(expected), 1))
    difference = float(np.max(differences))
    if not difference <= MAX_DIFFERENCE:  # also true for NaN
        raise RunError(f"ONNX Runtime differs from PyTorch by {difference:.2g}. Expected at most {MAX_DIFFERENCE:g}.")
    return difference


class _PrecisionReducer:
    """A converter of the float32 graph of `model`. It returns a graph with `metadata`, and an updated result."""

    def __init__(self, model: InferenceModel, metadata: OnnxMetadata, dataset: CalibrationDataset) -> None:
        self._model = model
        self._metadata = metadata
        self._dataset = dataset
        self._conv_roles = find_conv_roles(model)
        self._fp32_psnr = dataset.compute_psnr(model)

    def convert_to_fp16(self, fp32_graph: ModelProto, result: ExportResult) -> tuple[ModelProto, ExportResult]:
        graph = convert_to_fp16(fp32_graph, self._conv_roles)
        _set_metadata(graph, self._metadata)
        fp16_difference = check_fp16_on_graphics(self._model, fp32_graph, graph)
        psnr_lost = self._measure_psnr_loss(emulate_fp16(graph))
        return graph, replace(result, psnr_lost=psnr_lost, fp16_difference=fp16_difference)

    def quantize_to_int8(
        self, fp32_graph: ModelProto, result: ExportResult, symmetric: bool
    ) -> tuple[ModelProto, ExportResult]:
        inputs = self._dataset.build_inputs(self._model)
        feeds = [build_onnx_feed(tensors) for tensors in inputs]
        graph = quantize_to_int8(fp32_graph, self._conv_roles, feeds, symmetric=symmetric)
        _set_metadata(graph, self._metadata)
        psnr_lost = self._measure_psnr_loss(graph)
        if psnr_lost > MAX_CALIBRATION_LOSS_DB:
            log.info("Calibration alone loses %.3f dB. Starting quantization-aware training.", psnr_lost)
            int8_nodes = list_int8_nodes(fp32_graph, self._conv_roles)
            student, ranges = fine_tune_for_int8(self._model, int8_nodes, inputs, symmetric)
            tuned_graph = quantize_to_int8(build_onnx_graph(student), self._conv_roles, feeds, ranges, symmetric)
            _set_metadata(tuned_graph, self._metadata)
            tuned_psnr_lost = self._measure_psnr_loss(tuned_graph)
            if tuned_psnr_lost < psnr_lost:
                return tuned_graph, replace(result, psnr_lost=tuned_psnr_lost, fine_tuned=True)
            log.info("Training did not reduce the loss, so the calibrated model is kept. Try more calibration images.")
        return graph, replace(result, psnr_lost=psnr_lost)

    def _measure_psnr_loss(self, graph: ModelProto) -> float:
        return self._fp32_psnr - self._dataset.compute_psnr(OnnxModel(graph.SerializeToString()))
