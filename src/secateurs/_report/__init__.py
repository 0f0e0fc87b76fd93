"""A report's figures, and their rendering as text and as a page."""
