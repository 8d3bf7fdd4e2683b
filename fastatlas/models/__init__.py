"""Using an atlas with someone else's model.

`collect`, `attach`, `record_losses` and `insert` share one mechanism, in `_following.py`. It wraps the
`forward` of each module from the model down to a target module, and notes the call's padding on the way.
At the target, it calls a *visitor*: a function that runs in place of that module's `forward`.

    call            its visitor                                         the wrappers stay
    collect         keeps the rows that count                           for one batch
    attach          watches, replaces or edits them                     for a `with` block
    record_losses   runs an atlas layer, and keeps its loss             for a `with` block
    insert          blends them with the layer's reconstruction         for good

The calls are in `_collect.py`, `_attach.py`, `_losses.py` and `inserted/`.
`cache/` stores what `collect` gives. All are built on:
- `hooks/`: installing the wrappers, and deciding which calls they act on.
- `masks/`: which rows of an output are padding.
- `channels/`: whether an output is a convolutional map.
- `_modules.py`: finding a module by name, and the activations in its output.
- `_splicing.py`, `_far_rows.py`: putting a reconstruction in the activations' place, but not a huge row's.
"""

from fastatlas.models._attach import attach
from fastatlas.models._collect import collect
from fastatlas.models._losses import LossRecord, record_losses
from fastatlas.models.inserted import InsertedAtlas, insert, load_inserted, remove_inserted, save_inserted
from fastatlas.models.masks.tokens import after_first_token

__all__ = [
    "InsertedAtlas",
    "LossRecord",
    "after_first_token",
    "attach",
    "collect",
    "insert",
    "load_inserted",
    "record_losses",
    "remove_inserted",
    "save_inserted",
]
