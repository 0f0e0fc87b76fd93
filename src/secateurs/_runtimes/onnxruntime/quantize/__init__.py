"""From a float ONNX file to one with 8-bit or 4-bit numbers."""
