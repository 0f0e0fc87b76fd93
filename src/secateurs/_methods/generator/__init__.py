"""Quantizing and cutting a model that generates, block by block."""
