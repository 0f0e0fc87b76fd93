"""PyTorch as a runtime: eager or compiled, in the original's type or in fewer bits."""
