"""Models and data, read from hubs and files."""
