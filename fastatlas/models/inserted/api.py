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
    """Put `layer` on the output of a submodule for good, as part of the model.

    The model is changed in place. It gains the layer's parameters, and its own keep their names.
    The padding, and the rows far beyond the layer's data, pass through unchanged.

    Args:
        model: any module. DDP and FSDP must wrap it afterwards; PEFT and `torch.compile` may come first.
        module_name: a name from `model.named_modules()`. The first tensor h of its output is changed.
        layer: it moves to that module's device, and keeps its dtype. Float32 suits a 16-bit model too.
        mode: "blend" gives h + share * (layer(h) - h), with a trained share that starts at 0. So the model's
            output is at first the same as before. "replace" gives layer(h).
        channel_dim: the dimension of h along which a row lies: 1 for a convolutional map [B, C, H, W].
            By default it is the last one, and such a map is refused, at the latest when the model runs.
        skip_padding: if False, the padding goes through the layer like any other row. This is for models
            whose padding cannot be found, which are otherwise refused when they run.

    Returns:
        The inserted module, with the attributes `layer` and `share`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> inserted = insert(model, "0", AtlasAutoencoder(8, n_charts=4, chart_dim=2))
        >>> inserted.share.item()
        0.0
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
        The modules that were taken out, by the names of the modules that they followed.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> inserted = insert(model, "0", AtlasAutoencoder(8, n_charts=4, chart_dim=2))
        >>> list(remove_inserted(model))
        ['0']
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
    """Save a model's inserted atlases, with where and how they sit, and none of the model's own weights.

    A save that fails or is killed leaves the folder's earlier save whole.

    Args:
        model: a model with inserted atlases, or a wrapper of it. Under FSDP2, all ranks must call this.
        folder: where to write. It is created if need be, and its other files stay.
        state_dict: the model's state dict, if you have gathered it. One rank can then save alone.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> inserted = insert(model, "0", AtlasAutoencoder(8, n_charts=4, chart_dim=2))
        >>> save_inserted(model, "atlas")
    """
    if not atlases_in(_modules.find(model, "")):
        raise ValueError(f"model must hold an atlas from insert, got a {type(model).__name__} with none")
    saving.save(model, as_path("folder", folder), saving.states_of(model, state_dict))


def load_inserted(
    model: nn.Module, folder: str | os.PathLike[str], *, strict: bool = True
) -> dict[str, InsertedAtlas]:
    """Insert the atlases that a folder holds. If anything does not fit, the model is left as it was.

    Where the model already has an atlas of the same kind, that one gets the saved values.

    Args:
        model: a model like the one that was saved. Either may be wrapped by PEFT or `torch.compile`.
        folder: what `save_inserted` wrote, or the `save_pretrained` of a model with inserted atlases.
        strict: refuse a model whose parameters have other names or shapes. Their values are not compared.

    Returns:
        The inserted modules, by the names of the modules that hold them. An atlas on an `nn.Sequential` is
        held by its last module.

    Example:
        >>> model, fresh = (torch.nn.Sequential(torch.nn.Linear(4, 8)) for _ in range(2))
        >>> inserted = insert(model, "0", AtlasAutoencoder(8, n_charts=4, chart_dim=2))
        >>> save_inserted(model, "atlas")
        >>> load_inserted(fresh, "atlas")["0"].layer.n_charts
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
