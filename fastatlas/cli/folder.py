"""Writing a folder of results so that nothing is overwritten by surprise or left half written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SUMMARY = "summary.json"
LAYER = "layer"
ROW_CHARTS = "row_charts.npy"
PICTURES = ("nerve.png", "barcode.png", "overlap.png", "coordinates.png", "history.png")


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check(folder: Path, overwrite: bool) -> None:
    """Raise OSError unless results can be written to `folder`."""
    existing = _nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise OSError(f"--out must be a folder that can be written to, and {existing} is not")
    taken = [name for name in (SUMMARY, LAYER, ROW_CHARTS, *PICTURES) if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise FileExistsError(
            f"{folder / taken[0]} already exists. Choose another --out, or pass --overwrite"
        )


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are complete."""
    with tempfile.TemporaryDirectory(prefix=".fastatlas-", dir=_nearest_existing(folder)) as scratch:
        stage = Path(scratch) / "results"  # a temporary folder's own permissions are private
        stage.mkdir()
        yield stage
        check(folder, overwrite)  # again, since the fit took time
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            stage.rename(folder)
            return
        # The summary goes first and comes back last, so a folder that has one holds one whole run.
        (folder / SUMMARY).unlink(missing_ok=True)
        for path in sorted(stage.rglob("*"), key=lambda path: (path.name == SUMMARY, path)):
            target = folder / path.relative_to(stage)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
