"""A stand-in for an accelerator. Its tensors hold CPU values, and it refuses what a real one would.

Importing this takes torch's one slot for a custom device, for good. So only `public_calls.py` does, in a
process of its own.
"""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import torchgen
import yaml
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.accelerator.synchronize = lambda device=None: None  # its operations end before they return
torch.autograd.set_multithreading_enabled(False)  # the device has no thread for backward passes
torch.__future__.set_overwrite_module_params_on_conversion(True)  # setting `.data` would lose the CPU values

DEVICE = torch.device("standin", 0)
RULES = SimpleNamespace(
    like_mps=False,  # or else like CUDA in deterministic mode
    tf32_settings=set(),  # those that its operations have run under
)

_ATEN = torch.ops.aten
_INDEXING = {_ATEN.index, _ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_}
_TAKE_CPU_SCALARS = {"where", "masked_fill", "fill", "index_fill", "floor_divide"}  # as pointwise ops do
_NONDETERMINISTIC = {_ATEN.median.dim, _ATEN.nanmedian.dim, _ATEN.histc.default, _ATEN.put_.default}


def _missing_on_mps():
    """The operators that have no kernel for MPS, by the table that this version of torch was built from."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(encoding="utf-8"), yaml.CSafeLoader)
    entries = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_kernel(entry):
        if "structured_delegate" in entry:
            return has_kernel(entries[entry["structured_delegate"]])
        if "dispatch" not in entry:
            return "ufunc_inner_loop" not in entry  # it is made of other operators
        return any(re.search(r"\bMPS\b|Composite", devices) for devices in entry["dispatch"])

    return {name for name, entry in entries.items() if not has_kernel(entry)}


_MISSING_ON_MPS = _missing_on_mps()
_MISSING_ON_MPS |= {"_linalg_eigh", "_linalg_svd", "linalg_qr"}  # in torch 2.11
_MISSING_ON_MPS |= {"frexp.Tensor"}  # it only calls one that is missing


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if RULES.like_mps and values.dtype == torch.float64:
            raise TypeError("the device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.on_cpu = values
        return tensor

    def tolist(self):
        return self.on_cpu.tolist()

    def __repr__(self):
        return f"OnDevice({self.on_cpu})"

    def __format__(self, specification):
        return format(self.on_cpu, specification)

    def __deepcopy__(self, memo):
        twin = OnDevice(copy.deepcopy(self.on_cpu, memo)).requires_grad_(self.requires_grad)
        vars(twin).update({**vars(self), "on_cpu": twin.on_cpu})
        return twin

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "fastatlas":  # our operators then run as they do for plain tensors
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        _check_devices(op, args, kwargs)
        _check_support(op, args, kwargs)

        cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
        result = op(*cpu_args, **cpu_kwargs)
        if torch.Tag.inplace_view in op.tags:  # such as `squeeze_`: the wrapper's shape must follow
            with no_dispatch():
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        if op._schema.is_mutable:
            return None if result is None else kwargs.get("out", args[0])
        if (kwargs.get("device") or DEVICE).type != DEVICE.type:
            return result
        with torch.inference_mode(
            args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
        ):
            return tree_map_only(torch.Tensor, OnDevice, result)


def _on_cpu(value):
    if isinstance(value, torch.device) and value.type == DEVICE.type:
        return torch.device("cpu")
    return value.on_cpu if isinstance(value, OnDevice) else value


def _check_devices(op, args, kwargs):
    if op.overloadpacket in _INDEXING and isinstance(args[0], OnDevice):
        args = args[2:]  # the indices may be on the CPU
    leaves = tree_leaves((args, kwargs))
    strangers = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not isinstance(leaf, OnDevice)]
    name = op.overloadpacket.__name__
    takes_scalars = (
        torch.Tag.pointwise in op.tags
        or op.overloadpacket in _INDEXING
        or name.rstrip("_") in _TAKE_CPU_SCALARS
        or name.startswith("_foreach")
    )
    writes_to_cpu = (
        op._schema.is_mutable
        and op.overloadpacket not in _INDEXING
        and args[0] is next(iter(strangers), None)
    )
    if (
        name != "copy_"
        and strangers
        and (writes_to_cpu or not takes_scalars or any(t.ndim for t in strangers))
    ):
        raise RuntimeError(f"{op} got tensors on two devices")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{op} got a CPU generator for a tensor on the device")


def _check_support(op, args, kwargs):
    RULES.tf32_settings.add(torch.backends.cuda.matmul.fp32_precision)
    if RULES.like_mps:
        if op.__name__.removesuffix(".default") in _MISSING_ON_MPS:
            raise NotImplementedError(f"{op} is not implemented for the device")
        return
    is_product = op.overloadpacket.__name__.startswith("scatter_reduce") and args[4] == "prod"
    is_weighted_count = op is _ATEN.bincount.default and len(args) > 1 and args[1] is not None
    if op in _NONDETERMINISTIC or is_product or is_weighted_count:
        raise RuntimeError(f"{op} has no deterministic implementation")


def _register_factory(name, factory):
    def on_device(*args, dtype=None, **_):
        return OnDevice(factory(*args, dtype=dtype, device="cpu"))

    _LIBRARY.impl(name, on_device, "PrivateUse1")


def _copy_from(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


# Operations with no tensor on the device among their arguments don't reach `__torch_dispatch__`.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")
_register_factory("empty.memory_format", torch.empty)
_register_factory("empty_strided", torch.empty_strided)
for _name in ("arange", "arange.start", "arange.start_step", "eye", "eye.m", "linspace"):
    _register_factory(_name, getattr(torch, _name.split(".")[0]))
