"""Repairs to Triton's interpreter (3.6 to 3.9), for the tests and for rehearsals.

It holds bfloat16 as uint16 bits, multiplies those bits in `dot`, and truncates where a GPU rounds.
"""

import functools

import numpy as np
import torch


@functools.cache
def repair_interpreter() -> None:
    """Call after setting TRITON_INTERPRET=1 and before the first launch."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(source), target)
        rounded = torch.from_numpy(widened(source).data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def patch_index(tensor, scope):
        # numpy 2.4 refuses int() of a one-element array, which is how `range` reads a runtime bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # The interpreter patches all of triton.language again on each call of a device function, which is
    # most of its run time. Once for each module in a launch is enough.
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def quiet_launch(self, *args, **kwargs):
        scopes.clear()
        with np.errstate(all="ignore"):  # a GPU makes NaN and infinity without a warning
            return launch(self, *args, **kwargs)

    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.cast_impl = rounding_cast
    builder.get_bf16 = lambda self, value: rounding_cast(self, self.get_fp32(value), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_index
    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = quiet_launch
