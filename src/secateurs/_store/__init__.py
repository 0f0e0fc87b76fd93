"""Saving a result to a folder, loading it again, and keeping a long job's stages on disk."""
