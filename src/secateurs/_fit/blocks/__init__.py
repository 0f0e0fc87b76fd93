"""Fitting whole blocks to the original's activations, by gradient descent."""
