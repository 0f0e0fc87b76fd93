"""Applying a cut to a copy of the user's module."""
