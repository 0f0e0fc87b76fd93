"""Choosing and rounding the types of a generator that exists only as a runtime's file."""
