"""Plain dictionaries and rows, laid out for a terminal."""
