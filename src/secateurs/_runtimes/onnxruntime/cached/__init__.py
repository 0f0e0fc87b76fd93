"""Cached decoders in ONNX, which onnxruntime-genai can run."""
