"""Between a model and a saved folder: gathering the atlases' values, and checking that a folder fits."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastatlas._torch import is_sharded
from fastatlas.layer import AtlasAutoencoder, rendezvous
from fastatlas.models.inserted import files, names
from fastatlas.models.inserted.atlas import InsertedAtlas
from fastatlas.models.inserted.files import Entry, Manifest

# Each inserted atlas's own state dict.
States = dict[InsertedAtlas, dict[str, Any]]


def states_of(model: nn.Module, state_dict: Mapping[str, Tensor] | None = None) -> States:
    """The atlases' values: those in the model's `state_dict` if it has them, and otherwise their own."""
    if state_dict is None:
        # After a forward pass, FSDP may still hold gathered copies, which mixed precision has rounded.
        sharded: list[Any] = [module for module in model.modules() if hasattr(module, "reshard")]
        for module in sharded:
            module.reshard()
    given = {names.plain_key(key): value for key, value in (state_dict or {}).items()}
    states: States = {}
    for name, module in model.named_modules():
        if isinstance(module, InsertedAtlas):
            state, prefix = module.state_dict(), names.plain_key(name)
            for key, value in state.items():
                state[key] = given.get(names.plain_key(f"{prefix}.{key}"), value)
            states[module] = state
    return states


def shards_in(states: States) -> list[Any]:
    return [value for state in states.values() for value in state.values() if is_sharded(value)]


def save(model: nn.Module, folder: Path, states: States) -> None:
    """If `states` are sharded, all ranks gather them together, and the first one writes."""
    shards = shards_in(states)
    if not shards:
        _write(model, folder, states)
        return

    mesh = shards[0].device_mesh
    groups = mesh.get_all_groups()
    if not all(rendezvous._all_arrive(group, shards[0].device) for group in groups):
        raise RuntimeError(
            f"A sharded atlas must be saved by all ranks together, but rank {dist.get_rank()} was alone. "
            "Save on all ranks, or gather the model's state dict and pass it as `state_dict` on one."
        )
    for state in states.values():
        state.update({key: value.full_tensor() for key, value in state.items() if is_sharded(value)})
    try:
        if not any(mesh.get_coordinate()):
            _write(model, folder, states)
    finally:
        for group in groups:  # so that no rank goes on to read a folder that is not there yet
            dist.barrier(group)


def _write(model: nn.Module, folder: Path, states: States) -> None:
    entries = []
    layer_folders: dict[AtlasAutoencoder, str] = {}
    save_layers: dict[str, Callable[[Path], None]] = {}
    for module_name, inserted in names.named_atlases(model).items():
        layer, state = inserted.layer, states[inserted]
        share = float(state["share"])
        if not math.isfinite(share):
            raise ValueError(f"the share of the atlas at {module_name!r} must be finite, got {share}")
        layer_folder = layer_folders.setdefault(layer, files.new_layer_folder())
        save_layers[layer_folder] = functools.partial(layer.save_pretrained, state_dict=_layer_state(state))
        entries.append(Entry(module_name, *inserted._settings, share, layer_folder))
    files.write(folder, Manifest(entries, names.weight_shapes(model)), save_layers)


def _layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """The layer's part of an inserted atlas's state dict, with its metadata."""
    state = copy.copy(state)
    del state["share"]
    nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "layer.")
    return state


def check_same_model(model: nn.Module, folder: Path, manifest: Manifest) -> None:
    """Raise unless the model's parameters have the names and shapes of those that the atlas was saved in."""
    saved, found = manifest.weight_shapes, names.weight_shapes(model)
    different = [name for name in {**saved, **found} if saved.get(name) != found.get(name)]
    if different:
        name = different[0]
        raise ValueError(
            f"model must be like the one that {folder} was saved from, but {len(different)} of their "
            f"parameters differ. The first is {name!r}: {saved.get(name, 'absent')} there, and "
            f"{found.get(name, 'absent')} here. If you have only resized or quantised the model, or changed "
            "its head, call load_inserted with strict=False."
        )


def read_layers(model: nn.Module, folder: Path, entries: list[Entry]) -> dict[str, AtlasAutoencoder]:
    """The saved layers, by their subfolders. Each must fit any atlas that the model has in its place."""
    present = names.named_atlases(model)
    layers: dict[str, AtlasAutoencoder] = {}
    first_entries: dict[AtlasAutoencoder, Entry] = {}  # for each of the model's layers
    for entry in entries:
        inserted = present.get(entry.module_name)
        if entry.layer_folder not in layers:
            layers[entry.layer_folder] = _read_layer(folder / entry.layer_folder, inserted)
        if inserted is not None:
            _check_same_atlas(inserted, entry, layers[entry.layer_folder])
            first = first_entries.setdefault(inserted.layer, entry)
            if first.layer_folder != entry.layer_folder:
                raise ValueError(
                    f"The model has one layer at both {first.module_name!r} and {entry.module_name!r}, and "
                    "the saved atlases there have one each. Call remove_inserted(model) first."
                )
    return layers


def _read_layer(path: Path, inserted: InsertedAtlas | None) -> AtlasAutoencoder:
    if not path.is_dir():
        raise FileNotFoundError(f"{path.parent / files.MANIFEST} names {path}, which is missing")
    if inserted is not None and any(is_sharded(weight) for weight in inserted.parameters()):
        raise ValueError("model must not be sharded yet, got one that is. Load the atlas before fully_shard.")
    # A folder holds no code, so a custom gate is copied from the atlas that the values are meant for.
    has_custom_gate = inserted is not None and inserted.layer._arguments()["gate"] == "custom"
    gate = copy.deepcopy(inserted.layer.gate) if inserted is not None and has_custom_gate else None
    try:
        return AtlasAutoencoder.from_pretrained(path, gate=gate)
    except ValueError as error:
        if inserted is None and "custom gate" in str(error):
            error.add_note("Insert a layer with such a gate first. load_inserted then gives it its values.")
        raise


def _check_same_atlas(inserted: InsertedAtlas, entry: Entry, layer: AtlasAutoencoder) -> None:
    saved = {"mode": entry.mode, "channel_dim": entry.channel_dim, **layer._arguments()}
    found = {"mode": inserted.mode, "channel_dim": inserted.channel_dim, **inserted.layer._arguments()}
    for name in saved:
        if saved[name] != found[name]:
            raise ValueError(
                f"The model already has an atlas at {entry.module_name!r}, with {name}={found[name]!r}, and "
                f"the saved one has {name}={saved[name]!r}. Call remove_inserted(model) first."
            )


@torch.no_grad()
def give_values(inserted: InsertedAtlas, entry: Entry, layer: AtlasAutoencoder) -> None:
    """Copy in place, so that an optimizer that holds the atlas's parameters goes on training them."""
    if inserted.layer is not layer:
        inserted.layer.load_state_dict(layer.state_dict())
    inserted.share.fill_(entry.share)
    inserted.skip_padding = entry.skip_padding


def reload(model: nn.Module, folder: Path) -> None:
    """Give the model's atlases the values that `folder` holds for them. This inserts none."""
    if not (folder / files.MANIFEST).is_file():
        return
    present = names.named_atlases(model)
    entries = [entry for entry in files.read(folder).atlases if entry.module_name in present]
    layers = read_layers(model, folder, entries)
    for entry in entries:
        give_values(present[entry.module_name], entry, layers[entry.layer_folder])
