"""The folder that `save_inserted` writes, and the fields of its format.

`inserted_atlases.json`, in format 1:
    library_name, format_version
    atlases: for each inserted atlas,
        module_name: the plain name of the module whose output it changes
        mode, channel_dim, skip_padding: as for `insert`
        share
        layer_folder: the name of its layer's subfolder. Atlases that share a layer share the subfolder
    weight_shapes: the shape of each of the model's own parameters, by its plain name

`inserted-atlas-<random>/` is a layer, as `AtlasAutoencoder.save_pretrained` writes it.

A save writes new subfolders, and then replaces the JSON file in one step. So whenever it is killed, that file
names a whole set of layers. The names clash with none of transformers' or PEFT's, which may share the folder.
"""

import contextlib
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastatlas._folders import remove_folder, staged
from fastatlas.models.inserted.atlas import Settings

MANIFEST = "inserted_atlases.json"
_FORMAT_VERSION = 1
_LAYER_FOLDER = re.compile("inserted-atlas-[0-9a-f]{8}")


class Entry(NamedTuple):
    """One inserted atlas."""

    module_name: str
    mode: str
    channel_dim: int | None
    skip_padding: bool
    share: float
    layer_folder: str

    @property
    def settings(self) -> Settings:
        return Settings(self.mode, self.channel_dim, self.skip_padding)


class Manifest(NamedTuple):
    """What the JSON file says."""

    atlases: list[Entry]
    weight_shapes: dict[str, list[int]]


def new_layer_folder() -> str:
    return f"inserted-atlas-{uuid.uuid4().hex[:8]}"


def write(folder: Path, manifest: Manifest, save_layers: Mapping[str, Callable[[Path], None]]) -> None:
    """`save_layers` has, for each subfolder's name, a function that writes a layer to a path."""
    fields = {
        "library_name": "fastatlas",
        "format_version": _FORMAT_VERSION,
        "atlases": [entry._asdict() for entry in manifest.atlases],
        "weight_shapes": manifest.weight_shapes,
    }

    def move_in(stage: Path) -> None:
        for name in save_layers:
            os.replace(stage / name, folder / name)
        outdated = _layer_folders(folder)
        os.replace(stage / MANIFEST, folder / MANIFEST)
        for name in outdated:
            with contextlib.suppress(FileNotFoundError):  # another rank's save has removed it
                remove_folder(folder / name)

    folder.mkdir(parents=True, exist_ok=True)  # ranks that save together would race to create it later
    with staged(folder, move_in) as stage:
        for name, save_layer in save_layers.items():
            save_layer(stage / name)
        (stage / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _layer_folders(folder: Path) -> set[str]:
    """Those of the save that `folder` now holds. If we can't read that save, we delete none of it."""
    try:
        return {entry.layer_folder for entry in read(folder).atlases}
    except (FileNotFoundError, ValueError):
        return set()


def read(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"folder must hold what save_inserted wrote, but there is no {path}")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(fields, dict) or fields.get("library_name") != "fastatlas":
        raise ValueError(f"{path} does not describe inserted atlases")
    if fields.get("format_version") != _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {fields.get('format_version')!r}, and this fastatlas reads up to "
            f"{_FORMAT_VERSION}. Upgrade fastatlas to open a newer version."
        )
    try:
        return Manifest(_entries(fields["atlases"]), dict(fields["weight_shapes"]))
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _entries(atlases: list[Mapping[str, Any]]) -> list[Entry]:
    entries = [_entry(atlas) for atlas in atlases]
    module_names = [entry.module_name for entry in entries]
    if not entries or len(set(module_names)) < len(entries):
        raise ValueError(f"atlases must name one or more modules, each once, got {module_names}")
    return entries


def _entry(fields: Mapping[str, Any]) -> Entry:
    entry = Entry(*(fields[name] for name in Entry._fields))
    entry.settings.checked()
    if not isinstance(entry.module_name, str):
        raise TypeError(f"module_name must be a string, got {entry.module_name!r}")
    if not math.isfinite(entry.share):
        raise ValueError(f"share must be finite, got {entry.share}")
    if not _LAYER_FOLDER.fullmatch(entry.layer_folder):  # so it cannot lead out of the folder
        raise ValueError(f"layer_folder must match {_LAYER_FOLDER.pattern}, got {entry.layer_folder!r}")
    return entry
