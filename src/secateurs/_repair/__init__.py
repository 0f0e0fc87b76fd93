"""Refitting the weights of a cut model to the original's activations."""
