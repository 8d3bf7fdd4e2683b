"""Noticing a convolutional map [B, C, H, W], whose rows do not lie along its last dimension.

- `checking.py`: checking `channel_dim`, and refusing such a map if there is none.
- `tracing.py`: following the channels through a model's operations.
"""
