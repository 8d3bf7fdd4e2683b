"""The `fastatlas` command."""

from fastatlas.cli.commands import main

__all__ = ["main"]
