"""The method "resolution"."""
