"""What a layer's charts and features stand for, and the page that shows it.

describing.py    `describe`: the pass over a cache
summaries.py     what that pass keeps about each chart, feature and token
tallies.py       counts and best rows of a stream, in bounded memory
texts.py         the text around a row's token
token_labels.py  a visible label for each token
entries.py       what is reported about one chart, feature or token
results.py       `Description`, which holds the entries
page/            the HTML page
"""

from fastatlas.analysis.description.describing import describe
from fastatlas.analysis.description.entries import Entry, Example, TokenInChart
from fastatlas.analysis.description.results import Description

__all__ = ["Description", "Entry", "Example", "TokenInChart", "describe"]
