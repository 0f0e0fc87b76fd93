"""Reports and tables, laid out as text for a terminal and as an HTML page."""
