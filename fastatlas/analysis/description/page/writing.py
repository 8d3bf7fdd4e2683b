"""Joining the template, the styles, the scripts and the data into one file."""

import base64
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from string import Template

from fastatlas import _folders

_STYLES = ("theme", "layout", "parts", "figures")
# They become one script. Each uses only those before it.
_SCRIPTS = (
    "elements",
    "atlas",
    "address",
    "text",
    "parts",
    "search",
    "figure",
    "map",
    "plot",
    "home_view",
    "list_views",
    "search_view",
    "coordinates",
    "chart_view",
    "feature_view",
    "main",
)


def write_page(data: object, path: str | os.PathLike[str]) -> None:
    """Write the page in one step, so that a failure leaves an earlier one whole."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path must name a file, got the folder {os.fspath(path)!r}")
    script = "\n".join(_source(f"scripts/{name}.js") for name in _SCRIPTS)
    html = Template(_source("template.html")).substitute(
        style="\n".join(_source(f"styles/{name}.css") for name in _STYLES),
        script=script,
        # The page's security policy lets only the script with this hash run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no text can end the element or open a comment.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
    )
    with _folders.staged(target.parent) as stage:
        (stage / target.name).write_bytes(html.encode())


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
