"""Turning the rows of a data file into the inputs and labels of one model."""
