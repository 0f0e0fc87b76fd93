"""ReadOptions models and data from hubs and files."""
