"""OpenVINO as a runtime. It reads the ONNX files that are built for it, and saves its own."""
