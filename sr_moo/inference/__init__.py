"""Inference with a trained model: loading, tiled upscaling, whole-image scoring and effective filters."""
