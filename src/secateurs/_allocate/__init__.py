"""Losses, costs and limits to widths. Pure numbers: no tensors and no modules."""
