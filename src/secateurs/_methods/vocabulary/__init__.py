"""The method "vocabulary"."""
