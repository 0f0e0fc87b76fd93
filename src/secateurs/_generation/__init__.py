"""Shrinking and auditing models that generate text with a KV cache, one block at a time."""
