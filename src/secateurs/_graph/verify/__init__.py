"""Checking that the model's own code computes what a cut is meant to compute."""
