"""Any kind of array, as something that can be sliced by rows and read at full precision."""

from numbers import Number
from typing import Any, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastatlas._torch import to_float64


def is_table(data: object) -> bool:
    return hasattr(data, "__array__") or sparse.issparse(data)


def as_table(data: Any) -> Any:
    """A tensor, an array or a CSR matrix of real numbers. It copies only what can't be sliced as it is."""
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"data must hold real numbers, got dtype {data.dtype}")
        return data.detach() if data.layout == torch.strided else data.detach().to_dense()
    if np.ma.is_masked(data):
        raise ValueError("data must have no masked entries; numpy.ma.compress_rows drops their rows")
    table = cast(Any, data).tocsr() if sparse.issparse(data) else np.asarray(data)
    if table.dtype.names:
        raise TypeError(
            "data must have plain columns, got a record array. "
            "Convert it with numpy.lib.recfunctions.structured_to_unstructured"
        )
    if table.dtype == object:  # a data frame with nullable, boolean or decimal columns among others
        return _as_floats(table)
    if not np.can_cast(table.dtype, np.longdouble):
        raise TypeError(f"data must hold real numbers, got dtype {table.dtype}")
    return table


def _as_floats(table: Any) -> Any:
    kinds = set(map(type, table.flat))
    bad = {
        kind
        for kind in kinds
        if not issubclass(kind, Number | np.bool_) or issubclass(kind, complex | np.timedelta64)
    }
    if not bad:
        return table.astype(np.float64)
    first = next(place for place, value in enumerate(table.flat) if type(value) in bad)
    row, column = divmod(first, table.shape[-1] if table.ndim else 1)
    raise TypeError(
        f"data must hold real numbers, got {table.flat[first]!r:.40} at row {row}, column {column}. "
        "Drop or fill missing values, and leave out or convert columns that are not numeric"
    )


def as_tensor(rows: Any) -> Tensor:
    """Some rows of a table: in float32 if that holds them exactly, and otherwise in float64."""
    if isinstance(rows, Tensor):
        narrow = rows.element_size() <= (4 if rows.is_floating_point() else 2)
        return rows.float() if narrow else to_float64(rows)
    rows = cast(Any, rows).toarray() if sparse.issparse(rows) else rows
    return torch.from_numpy(np.array(rows, np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64))
