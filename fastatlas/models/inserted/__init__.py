"""An atlas inside a model for good.

- `api.py`: `insert`, `remove_inserted`, `save_inserted` and `load_inserted`. Start here.
- `atlas.py`: the module that is inserted. It is a child of the module whose output it changes.
- `placing.py`: which module takes it as a child, and what is refused.
- `wiring.py`: the wrappers that make the model run it, and how copies and PEFT's changes keep them.
- `libraries.py`: what we add to the methods of transformers and PEFT that save, load and freeze.
- `names.py`: a module's name without the wrappers of DDP, `torch.compile` and PEFT.
- `saving.py`, `files.py`: gathering what is saved and checking what is loaded; the folder's format.

A pickled model names `atlas.InsertedAtlas` and `wiring.new_wired_module`. Those two must stay where they are.
"""

from fastatlas.models.inserted.api import insert, load_inserted, remove_inserted, save_inserted
from fastatlas.models.inserted.atlas import InsertedAtlas

__all__ = ["InsertedAtlas", "insert", "load_inserted", "remove_inserted", "save_inserted"]
