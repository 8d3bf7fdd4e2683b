"""The checkpoint on disk: a folder with `config.json` and `model.safetensors`."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from fastatlas._folders import checksum, staged, write_tensors
from fastatlas._torch import is_sharded
from fastatlas.layer import formats, untouched
from fastatlas.layer.gates import DistanceGate

Layer = TypeVar("Layer", bound=nn.Module)

CONFIG, TENSORS = "config.json", "model.safetensors"
# Two files can't be replaced in one step. The new config waits under this name while the tensors are, so
# whenever a save is killed, one of the two configs belongs with them.
_NEXT_CONFIG = "config.json.next"
_RANDOM_CHECKSUMS = "random_weights_checksums"  # by which `train` knows a layer that was saved untrained


def save(
    cls: type[Layer], arguments: Mapping[str, Any], gate: nn.Module, folder: Path, state: Mapping[str, Tensor]
) -> None:
    skeleton = _skeleton(cls, arguments, gate if arguments["gate"] == "custom" else None)
    _check_state("the state dict", state, skeleton)
    fields = formats.FIELDS[formats.oldest_format_for(arguments, state)]
    _write(folder, {name: arguments[name] for name in fields}, state)


def load(cls: type[Layer], fetch: Callable[[str], Path], gate: nn.Module | None, backend: str) -> Layer:
    """`fetch` gives a file's path from its name. The tensors are fetched only once the config is valid."""
    config = _current_config(fetch(CONFIG))
    arguments = _read_arguments(config)
    if (arguments["gate"] == "custom") != isinstance(gate, nn.Module):
        wanted = "a module like the saved one" if arguments["gate"] == "custom" else "None"
        raise ValueError(f"gate must be {wanted} for a {arguments['gate']} gate, got {gate!r}")
    try:
        layer = _skeleton(cls, {**arguments, "backend": backend}, gate)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{config} describes no valid layer: {error}") from error
    state = _read_state(fetch(TENSORS), arguments, layer)
    if gate is not None:  # one object for each set of tied parameters, which keeps them tied
        first_names: dict[int, str] = {}
        for name, parameter in gate.named_parameters("gate", remove_duplicate=False):
            first = first_names.setdefault(id(parameter), name)
            state[name] = nn.Parameter(state[name], False) if first == name else state[first]
    layer.load_state_dict(state, assign=True)
    return layer


def _config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"library_name": "fastatlas", "format_version": formats.format_with(arguments), **arguments}


def _skeleton(cls: type[Layer], arguments: Mapping[str, Any], gate: nn.Module | None) -> Layer:
    """A layer with shapes but no values, which costs no memory and draws no random numbers."""
    return cls(**{**arguments, "gate": arguments["gate"] if gate is None else gate}, device="meta")


def _check_unsharded(state: Mapping[str, Tensor]) -> None:
    for name, tensor in state.items():
        if is_sharded(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name!r} must hold all its values to be saved, got a sharded or meta tensor. "
                "Gather the layer's state on every rank, then pass it as `state_dict` on one."
            )


def check_replaceable(folder: Path) -> None:
    """Raise unless a checkpoint can be written to `folder` without destroying someone else's."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder must be a directory, got the file {folder}")
    if (folder / CONFIG).exists() or (folder / TENSORS).exists():
        try:
            _read_json(_current_config(folder / CONFIG))
        except (ValueError, FileNotFoundError) as error:
            raise FileExistsError(
                f"{folder} seems to hold another model, which saving would overwrite"
            ) from error


def _write(folder: Path, arguments: Mapping[str, Any], state: Mapping[str, Tensor]) -> None:
    """Write both files aside, then rename them into place. The folder's other files stay."""
    _check_unsharded(state)
    check_replaceable(folder)
    # The copies also separate tied tensors, which safetensors refuses.
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in state.items()}
    metadata = {"format": "pt", "arguments": json.dumps(arguments), "sha256": checksum(tensors)}
    metadata[_RANDOM_CHECKSUMS] = json.dumps(untouched.checksums_in(state))
    with staged(folder, lambda stage: move_in(stage, folder)) as stage:
        (stage / CONFIG).write_text(json.dumps(_config(arguments), indent=2) + "\n", encoding="utf-8")
        write_tensors(stage / TENSORS, tensors, metadata)


def move_in(stage: Path, folder: Path) -> None:
    """Replace the checkpoint in `folder` with the one in `stage`."""
    waiting = folder / _NEXT_CONFIG
    if _current_config(folder / CONFIG) == waiting:  # finish what a killed save began
        os.replace(waiting, folder / CONFIG)
    try:
        os.replace(stage / CONFIG, waiting)
        os.replace(stage / TENSORS, folder / TENSORS)
    finally:
        if (stage / TENSORS).exists():
            waiting.unlink(missing_ok=True)
    os.replace(waiting, folder / CONFIG)


def _current_config(config: Path) -> Path:
    """`config`, or the next one if a killed save got as far as its tensors."""
    from safetensors import SafetensorError, safe_open

    waiting = config.with_name(_NEXT_CONFIG)
    try:
        next_config = _read_json(waiting)
        with safe_open(config.with_name(TENSORS), "pt") as file:
            saved_with = json.loads((file.metadata() or {})["arguments"])
    except (FileNotFoundError, KeyError, ValueError, SafetensorError):
        return config
    return waiting if next_config == _config(saved_with) else config


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
    if not isinstance(config, dict) or config.get("library_name") != "fastatlas":
        raise ValueError(f'{path} is no fastatlas config: it lacks "library_name": "fastatlas"')
    return config


def _read_arguments(path: Path) -> dict[str, Any]:
    """The layer's constructor arguments."""
    config = _read_json(path)
    version = config.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"format_version in {path} must be a positive integer, got {version!r}")
    if version > formats.LATEST:
        raise ValueError(
            f"{path} has format_version {version}, and this fastatlas reads up to {formats.LATEST}. "
            "Upgrade fastatlas to open the newer version."
        )
    names = formats.FIELDS[version]
    if missing := [name for name in names if name not in config]:
        raise ValueError(f"{path} lacks {missing}")
    return {name: config[name] for name in names}


def _read_state(path: Path, arguments: Mapping[str, Any], skeleton: nn.Module) -> dict[str, Tensor]:
    """The tensors, which must have the names and shapes of `skeleton`'s and belong with `arguments`."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            # Copies, so that the layer does not depend on a mapped file.
            state = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    _check_state(str(path), state, skeleton)
    if "sha256" in metadata and metadata["sha256"] != checksum(state):
        raise ValueError(f"{path} is damaged: its tensors do not match the checksum that was saved with them")
    saved_with = metadata.get("arguments")
    if saved_with is not None and saved_with != json.dumps(arguments):
        raise ValueError(f"{path} was saved with {saved_with}, but {CONFIG} says {json.dumps(arguments)}")
    return untouched.with_checksums(state, json.loads(metadata.get(_RANDOM_CHECKSUMS, "{}")))


def _check_state(source: str, state: Mapping[str, Tensor], skeleton: nn.Module) -> None:
    if isinstance(skeleton.gate, DistanceGate):
        skeleton.gate.expect_offsets("gate.offsets" in state)
    expected = skeleton.state_dict()
    missing, unexpected = sorted(expected.keys() - state.keys()), sorted(state.keys() - expected.keys())
    if missing or unexpected:
        raise ValueError(f"{source} must hold the layer's tensors, but lacks {missing} and adds {unexpected}")
    for name, wanted in expected.items():
        found = state[name]
        if not isinstance(found, Tensor):
            raise TypeError(f"{name!r} in {source} must be a tensor, got {type(found).__name__}")
        if found.shape != wanted.shape:
            raise ValueError(
                f"{name!r} in {source} must have shape {list(wanted.shape)}, got {list(found.shape)}"
            )
        if found.is_floating_point() != wanted.is_floating_point():
            raise ValueError(f"{name!r} in {source} must have a dtype like {wanted.dtype}, got {found.dtype}")
