"""What a layer's charts and features stand for, and the page that shows it."""

from fastatlas.analysis.description.describing import describe
from fastatlas.analysis.description.results import Description, Entry, Example

__all__ = ["Description", "Entry", "Example", "describe"]
