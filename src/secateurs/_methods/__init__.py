"""The ways to shrink a model."""
