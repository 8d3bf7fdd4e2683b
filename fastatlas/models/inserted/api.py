"""Inserting an atlas into a model, and saving and loading it."""

import os
from collections.abc import Mapping

from torch import Tensor, nn

from fastatlas._folders import as_path
from fastatlas.layer import AtlasAutoencoder
from fastatlas.models import _modules
from fastatlas.models.inserted import files, names, placing, saving
from fastatlas.models.inserted.atlas import CHILD_NAME, InsertedAtlas, Settings, atlas_of, atlases_in
from fastatlas.models.inserted.wiring import rewire


def insert(
    model: nn.Module,
    module_name: str,
    layer: AtlasAutoencoder,
    *,
    mode: str = "blend",
    channel_dim: int | None = None,
    skip_padding: bool = True,
) -> InsertedAtlas:
    """Make a layer a lasting part of a model, on the output of one of its modules, as PEFT adds an adapter.

    The model is changed in place. It then runs the layer in every call, and is trained, copied and saved
    with it. The module gains a child named `inserted_atlas`, and the model's own parameters keep their names.
    A model may hold several atlases, one on each module.

    Train the layer on that module's output first, or at least call `layer.initialize` on a sample of it.
    Padding passes through unchanged, and so do rows that lie far beyond the layer's data, as in `attach`.

    Args:
        model: any `nn.Module`. Wrap it in DDP or FSDP afterwards. PEFT and `torch.compile` may come first.
            Cast or quantise it before you insert.
        module_name: a name from `model.named_modules()`, of a module that the model calls. The first tensor
            of its output is changed. Below, that tensor is h.
        layer: the `AtlasAutoencoder`. It moves to that module's device, and keeps its dtype. Keep it in
            float32 in a 16-bit model too, where small updates would be rounded away.
        mode: "blend" gives `h + share * (layer(h) - h)`. The share is a parameter that starts at 0, so the
            model's output is at first the same as before. "replace" gives `layer(h)`.
        channel_dim: the dimension of the output along which a row lies. Give 1 for a convolutional map
            `[B, C, H, W]`, which then has a row of C numbers for each position. By default it is the last
            dimension, and such a map is refused. -1 takes the last dimension with no check.
        skip_padding: if False, padding goes through the layer like any other row. This is for models whose
            padding cannot be found, which are otherwise refused when they run.

    Returns:
        The `InsertedAtlas`, with the attributes `layer` and `share`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> x = torch.randn(10, 4)
        >>> before = model(x)
        >>> inserted = fastatlas.insert(model, "0", fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2))
        >>> inserted.share.item(), torch.equal(model(x), before)
        (0.0, True)
    """
    settings = Settings(mode, channel_dim, skip_padding).checked()
    if not isinstance(layer, AtlasAutoencoder):
        raise TypeError(f"layer must be an AtlasAutoencoder, got {type(layer).__name__}")
    target = placing.free_target(model, module_name, layer, settings)
    models = placing.models_around(model, [target])
    inserted = placing.add_atlas(model, target, layer, settings)
    for outer in models:
        rewire(outer)
    return inserted


def remove_inserted(model: nn.Module) -> dict[str, InsertedAtlas]:
    """Take all inserted atlases out of a model, which is then the plain model again.

    Args:
        model: a model that `insert` or `load_inserted` was given, or a wrapper of it.

    Returns:
        A dict from the name of each module that had an atlas to the `InsertedAtlas` that was taken out.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> inserted = fastatlas.insert(model, "0", layer)
        >>> fastatlas.remove_inserted(model) == {"0": inserted}
        True
    """
    removed = names.named_atlases(_modules.find(model, ""))
    for module in list(model.modules()):
        if atlas_of(module) is not None:
            delattr(module, CHILD_NAME)
    rewire(model)
    return removed


def save_inserted(
    model: nn.Module, folder: str | os.PathLike[str], *, state_dict: Mapping[str, Tensor] | None = None
) -> None:
    """Save a model's inserted atlases, with their places and settings, and none of the model's own weights.

    The folder gets JSON and safetensors files, and no code. A save that fails or is killed leaves the
    folder's earlier save whole. `load_inserted` reads it.

    Args:
        model: a model with inserted atlases, or a wrapper of it. Under FSDP2, all ranks must call this.
        folder: where to write. It is created if need be, and its other files stay.
        state_dict: the model's state dict, if you have gathered it. One rank can then save alone.

    Raises:
        ValueError: if the model has no inserted atlas.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> inserted = fastatlas.insert(model, "0", layer)
        >>> fastatlas.save_inserted(model, "atlas")
    """
    if not atlases_in(_modules.find(model, "")):
        raise ValueError(f"model must hold an atlas from insert, got a {type(model).__name__} with none")
    saving.save(model, as_path("folder", folder), saving.states_of(model, state_dict))


def load_inserted(
    model: nn.Module, folder: str | os.PathLike[str], *, strict: bool = True
) -> dict[str, InsertedAtlas]:
    """Insert the atlases that a folder holds into a model.

    Where the model already has an atlas of the same kind, that one gets the saved values. So to load a layer
    with a custom gate, first insert one that is built like it.

    Args:
        model: a model like the one that was saved. Either may be wrapped by PEFT or `torch.compile`. Wrap it
            in DDP or FSDP afterwards.
        folder: what `save_inserted` wrote. The `save_pretrained` of transformers or PEFT writes the same for
            a model with inserted atlases.
        strict: whether to refuse a model whose parameters have other names or shapes than the saved model's.
            Their values are not compared. Pass False if you have only resized or quantised the model, or
            changed its head.

    Returns:
        A dict from each module's name to its `InsertedAtlas`. An atlas on an `nn.Sequential` has the name of
            that module's last child.

    Raises:
        ValueError: if the saved atlases do not fit the model. The model is left as it was.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> inserted = fastatlas.insert(model, "0", layer)
        >>> fastatlas.save_inserted(model, "atlas")
        >>> fresh = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> fastatlas.load_inserted(fresh, "atlas")["0"].layer.n_charts
        4
    """
    present = names.named_atlases(_modules.find(model, ""))
    path = as_path("folder", folder)
    manifest = files.read(path)
    if strict:
        saving.check_same_model(model, path, manifest)
    layers = saving.read_layers(model, path, manifest.atlases)
    targets = {
        entry.module_name: placing.free_target(
            model, entry.module_name, layers[entry.layer_folder], entry.settings
        )
        for entry in manifest.atlases
        if entry.module_name not in present
    }
    models = placing.models_around(model, list(targets.values()))

    # All is checked, so the model may change now.
    loaded = {}
    for entry in manifest.atlases:
        name, layer = entry.module_name, layers[entry.layer_folder]
        loaded[name] = present.get(name) or placing.add_atlas(model, targets[name], layer, entry.settings)
        saving.give_values(loaded[name], entry, layer)
    for outer in models:
        rewire(outer)
    return loaded
