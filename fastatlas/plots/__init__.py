"""Pictures of a fitted atlas.

Each function returns a matplotlib `Figure` of its own: save it with `figure.savefig(path)`. None of them
touches pyplot or matplotlib's global settings.
"""

from fastatlas.plots._places import angles, layout, loops
from fastatlas.plots._rows import coordinates, nerve
from fastatlas.plots._summaries import barcode, history, overlap

__all__ = ["angles", "barcode", "coordinates", "history", "layout", "loops", "nerve", "overlap"]
