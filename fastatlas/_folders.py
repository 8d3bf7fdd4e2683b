"""Writing a folder so that nothing is left half written, and the tensor files in it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SCRATCH = ".fastatlas-"


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {type(value).__name__}")
    path = Path(os.path.expanduser(value)).absolute()
    if not nearest_existing(path).is_dir():
        raise NotADirectoryError(f"{name} must be a directory, got the file {nearest_existing(path)}")
    return path


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _move_files(stage: Path, folder: Path) -> None:
    for path in sorted(stage.iterdir()):
        os.replace(path, folder / path.name)


def _sync_names(*folders: Path) -> None:
    """Flush the folders' entries to disk, so that a power cut cannot undo a rename in them."""
    for folder in folders:
        with suppress(OSError):  # not every system can
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def staged(folder: Path, move_in: Callable[[Path], None] | None = None) -> Iterator[Path]:
    """Give a scratch folder to write in, and put its files into `folder` when the block ends.

    If `folder` does not exist, the scratch folder is renamed to it. Otherwise `move_in` is called with the
    scratch folder. By default, each file then replaces the one of the same name.
    """
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=nearest_existing(folder)) as scratch:
        stage = Path(scratch, "new")  # a temporary folder's own permissions are private
        stage.mkdir()
        yield stage
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            os.replace(stage, folder)
        elif move_in is None:
            _move_files(stage, folder)
        else:
            move_in(stage)
        _sync_names(folder, folder.parent)


def remove_scratch(folder: Path) -> None:
    """Delete what killed writers left in `folder`."""
    for path in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that nobody finds it half deleted."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder.parent) as scratch:
        os.replace(folder, Path(scratch, "old"))


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private
    try:
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(mode)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """A safetensors file. Its tensors may be views of the mapped file."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
