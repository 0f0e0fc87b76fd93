"""Which channels go together, and how to take them out of the user's own module."""
