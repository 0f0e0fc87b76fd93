"""Outputs and labels to numbers."""
