"""The method "tokens"."""
