"""Reading the user's data file."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fastatlas.cli.table import TextOptions, read_table

_OTHER_FORMATS = (".npz", ".pt", ".pth", ".pkl", ".gz", ".zip", ".xls", ".xlsx", ".parquet", ".h5", ".mat")


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"expected a complete .npy file of numbers ({error})") from error


def _read_safetensors(path: Path, name: str | None) -> NDArray[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            names = list(file.keys())
            if name is None and len(names) == 1:
                name = names[0]
            if name is None or name not in names:
                known = ", ".join(map(repr, names[:20])) or "none"
                raise ValueError(f"--tensor must name one of the file's {len(names)} tensors: {known}")
            tensor: torch.Tensor = file.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(f"expected a complete .safetensors file ({error})") from error
    # NumPy has no bfloat16 or float8.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def read_rows(path: Path, tensor: str | None, text: TextOptions) -> tuple[NDArray[Any], list[str]]:
    """The rows [N, D] in a file, and notes on how it was read. A .npy file is mapped, not loaded."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(
            f"{suffix} files are not read. Save the rows as .npy, .safetensors or delimited text"
        )
    if tensor is not None and suffix != ".safetensors":
        raise ValueError("--tensor applies only to .safetensors files")
    if suffix not in (".npy", ".safetensors"):
        try:
            return read_table(path, text)
        except csv.Error as error:  # such as a quote that opens an endless cell
            raise ValueError(f"expected delimited text ({error})") from error
    if text != TextOptions():
        raise ValueError(
            "--columns, --delimiter, --decimal, --skip-lines, --no-header and --encoding apply only to text"
        )
    rows = _read_npy(path) if suffix == ".npy" else _read_safetensors(path, tensor)
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"expected an array of real numbers, got dtype {rows.dtype}")
    if rows.ndim != 2:
        raise ValueError(
            f"expected rank 2, [rows, columns], got rank {rows.ndim} with shape {list(rows.shape)}"
        )
    return rows, []
