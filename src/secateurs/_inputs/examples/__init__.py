"""Rows of a table as the inputs and labels of one model."""
