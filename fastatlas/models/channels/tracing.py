"""Following a model's channels from one operation to the next.

A shape does not show where the channels are: [8, 64, 64, 64] may be a convolution's map, a channels-last map
or attention heads. The operations that made the tensor do show it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

# The dimensions that hold a tensor's channels. There are several once the channels are split into heads or
# groups, and none if we don't know.
Dims = frozenset[int]

# Operations, by their names in torch.
_CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
_NORMS_OF_MAPS = {"batch_norm", "group_norm", "instance_norm"}
_ON_LAST_DIM = {"linear", "embedding"}
_NORMS_OF_LAST_DIMS = {"layer_norm", "rms_norm"}
_PERMUTATIONS = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "__get__"}  # x.mT
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum", "tensordot", "scaled_dot_product_attention"}


class ChannelTracer(TorchFunctionMode):
    """A context that notes, for each tensor that is made in it, which dimensions hold the channels."""

    def __init__(self) -> None:
        super().__init__()
        self._dims = WeakIdKeyDictionary()
        self._has_seen_map = False

    def map_channel_dim(self, tensor: Tensor) -> int | None:
        """Where the channels are, if `tensor` is a convolutional map and they are not last."""
        dims = self._dims_of(tensor)
        if not self._has_seen_map or not dims or tensor.ndim - 1 in dims:
            return None
        return max(dims)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        for output in _tensors_in(result):
            self._dims[output] = self._dims_after(function, args, kwargs, output)
        return result

    def _dims_of(self, tensor: Tensor) -> Dims:
        dims: Dims = self._dims.get(tensor, Dims())
        return dims

    def _dims_after(self, function: Callable[..., Any], args: Any, kwargs: Any, output: Tensor) -> Dims:
        name = getattr(function, "__name__", "")
        inputs = _tensors_in((args, kwargs))
        if not inputs or name in _PRODUCTS:
            return Dims()
        if name in _CONVOLUTIONS:
            self._has_seen_map = True
            n_spatial_dims = inputs[1].ndim - 2  # of the weight
            return Dims({output.ndim - n_spatial_dims - 1})
        if name in _NORMS_OF_MAPS:
            self._has_seen_map = True
            return Dims({1})
        if name in _ON_LAST_DIM or (name in _NORMS_OF_LAST_DIMS and _normalises_one_dim(args, kwargs)):
            return Dims({output.ndim - 1})

        source, dims = inputs[0], self._dims_of(inputs[0])
        if dims and name in _PERMUTATIONS and args and output.ndim == source.ndim:
            return _permuted(dims, source.ndim, lambda probe: function(probe, *args[1:], **kwargs))
        if dims and name in _RESHAPES:
            return _reshaped(dims, source.shape, output.shape)
        if dims and output.ndim != source.ndim and len(inputs) == 1:
            return _after_indexing(dims, source.shape, output.shape)
        # Activations, sums, pooling and the like leave the dimensions where they are.
        return _agreed([self._dims_of(tensor) for tensor in inputs if tensor.ndim == output.ndim])


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_nested]


def _normalises_one_dim(args: Any, kwargs: Any) -> bool:
    shape = args[1] if len(args) > 1 else kwargs["normalized_shape"]
    return isinstance(shape, int) or len(shape) == 1


def _permuted(dims: Dims, ndim: int, permute: Callable[[Tensor], Tensor]) -> Dims:
    """Permute a tensor whose sizes all differ, and see where each size goes."""
    sizes = [dim + 2 for dim in range(ndim)]
    new_sizes = list(permute(torch.empty(sizes, device="meta")).shape)
    return Dims(new_sizes.index(sizes[dim]) for dim in dims)


def _reshaped(dims: Dims, shape: Sequence[int], new_shape: Sequence[int]) -> Dims:
    """Which dimensions hold the channels after a reshape.

    Each dimension spans a range of the running product of the sizes. The new dimensions that overlap the
    range of one of `dims` hold them.
    """
    spans = [(math.prod(shape[:dim]), math.prod(shape[: dim + 1])) for dim in dims]
    return Dims(
        dim
        for dim in range(len(new_shape))
        for start, end in spans
        if new_shape[dim] > 1 and math.prod(new_shape[:dim]) < end and math.prod(new_shape[: dim + 1]) > start
    )


def _after_indexing(dims: Dims, shape: Sequence[int], new_shape: Sequence[int]) -> Dims:
    """Which dimensions hold the channels after an index or a mean. Only simple cases are followed."""
    if not new_shape:
        return Dims()
    if new_shape[-1] == shape[-1] and len(shape) - 1 in dims:
        return Dims({len(new_shape) - 1})
    n_leading = max(dims) + 1
    return dims if new_shape[:n_leading] == shape[:n_leading] else Dims()


def _agreed(dims_of_inputs: list[Dims]) -> Dims:
    """The dimensions that all the known inputs share. If there are none, the channels may be in any."""
    known = [dims for dims in dims_of_inputs if dims]
    if not known:
        return Dims()
    return Dims.intersection(*known) or Dims.union(*known)
