"""Comparing two models on the same examples."""
