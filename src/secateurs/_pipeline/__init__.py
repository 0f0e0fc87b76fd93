"""The public calls, each a short sequence of the stages."""
