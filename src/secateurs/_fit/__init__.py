"""Measuring the original on the calibration examples, and fitting weights to its answers."""
