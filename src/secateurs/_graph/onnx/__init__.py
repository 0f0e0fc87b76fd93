"""An ONNX file as a PyTorch module, so that it can be cut, repaired and quantized like any."""
