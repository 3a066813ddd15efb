"""ONNX export: translation, quantization and latency."""
