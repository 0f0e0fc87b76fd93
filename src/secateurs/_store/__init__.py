"""A result as a folder, and back."""
