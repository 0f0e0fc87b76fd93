"""Refitting a cut model's layers to the original's activations, by least squares."""
