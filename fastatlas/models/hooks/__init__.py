"""Stepping into a model's calls for the length of a `with` block, or for good. Start with `block.py`."""
