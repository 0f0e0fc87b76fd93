"""Widths to multiply-adds, parameters, bytes and predicted time."""
