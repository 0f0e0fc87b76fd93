"""Reducing both models' outputs to a few numbers for each example."""
