"""Quantizing a float ONNX file to 8 or 4 bits."""
