"""A model's recorded graph: which channels go together, and how to remove them safely."""
