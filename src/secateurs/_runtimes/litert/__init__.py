"""LiteRT, which runs .tflite files on phones."""
