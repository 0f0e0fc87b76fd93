"""Two models and data to a report."""
