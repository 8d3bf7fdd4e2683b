"""A description's page: a fixed template, with the data as JSON that its script only ever shows as text."""

import base64
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from string import Template

from fastatlas import _folders


def save(data: object, path: str | os.PathLike[str]) -> None:
    """Write the page in one step, so that a failure leaves an earlier one whole."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path must name a file, got the folder {os.fspath(path)!r}")
    template, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.js")
    )
    html = Template(template).substitute(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<" in it, no text can end the element or open a comment.
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
    )
    with _folders.staged(target.parent) as stage:
        (stage / target.name).write_bytes(html.encode())
