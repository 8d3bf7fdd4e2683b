"""Stepping into a model's calls for the length of a `with` block. Start with `block.py`."""
