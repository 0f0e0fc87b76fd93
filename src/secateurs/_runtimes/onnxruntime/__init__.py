"""Exporting, quantizing and running ONNX files."""
