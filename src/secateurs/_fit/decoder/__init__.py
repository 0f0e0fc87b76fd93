"""Running and measuring a decoder one block at a time."""
