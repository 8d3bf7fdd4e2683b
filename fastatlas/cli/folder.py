"""The folder of results, in which nothing is overwritten by surprise."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from fastatlas import _folders
from fastatlas.layer import checkpoint

SUMMARY = "summary.json"
LAYER = "layer"
ROW_CHARTS = "row_charts.npy"
PICTURES = ("nerve.png", "barcode.png", "overlap.png", "coordinates.png", "history.png")
ROW_PIECES = "row_pieces.npy"
ROW_LAYOUT = "row_layout.npy"
LAYOUT_PICTURE = "layout.png"
ROW_ANGLES = "row_angles.npy"
ANGLES_PICTURE = "loop_angles.png"
LOOPS_PICTURE = "loops.png"
# A run may leave these out, as it does the angles of a shape with no loop.
_OPTIONAL = (ROW_PIECES, ROW_LAYOUT, LAYOUT_PICTURE, ROW_ANGLES, ANGLES_PICTURE, LOOPS_PICTURE)


def check(folder: Path, overwrite: bool) -> None:
    """Raise OSError unless results can be written to `folder`."""
    existing = _folders.nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise OSError(f"--out must be a folder that can be written to, and {existing} is not")
    results = (SUMMARY, LAYER, ROW_CHARTS, *PICTURES, *_OPTIONAL)
    taken = [name for name in results if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise FileExistsError(
            f"{folder / taken[0]} already exists. Choose another --out, or pass --overwrite"
        )
    checkpoint.check_replaceable(folder / LAYER)


def staged(folder: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """A scratch folder whose files move into `folder` once all of them are complete."""

    def move_in(stage: Path) -> None:
        check(folder, overwrite)  # again, since the fit took time
        # The summary goes first and comes back last, so a folder that has one holds one whole run.
        for name in (SUMMARY, *_OPTIONAL):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(stage.iterdir(), key=lambda path: (path.name == SUMMARY, path)):
            if path.name == LAYER and (folder / LAYER).exists():
                checkpoint.move_in(path, folder / LAYER)
            else:
                path.replace(folder / path.name)

    return _folders.staged(folder, move_in)
