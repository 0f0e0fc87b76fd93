"""Comparing two models: tasks, metrics, the report and its rendering."""
