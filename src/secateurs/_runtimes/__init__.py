"""A model as something that runs and can be timed: in torch, or exported to ONNX Runtime."""
