"""A run on disk. Each checkpoint is a folder `step-N` that appears whole, by one rename.

It holds the layer as `save_pretrained` writes it, and `run.safetensors`, which `formats.py` describes.
"""

import contextlib
import copy
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastatlas._folders import checksum, open_tensors, remove_folder, remove_scratch, staged, write_tensors
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training import formats
from fastatlas.training.fingerprints import DataFingerprint
from fastatlas.training.formats import Record
from fastatlas.training.ranks import Ranks

_RUN = "run.safetensors"


class Checkpoint(NamedTuple):
    """One checkpoint, as it was read."""

    path: Path
    version: int
    record: Record
    tensors: dict[str, Tensor]

    def load_layer(self, like: AtlasAutoencoder) -> AtlasAutoencoder:
        gate = copy.deepcopy(like.gate) if self.record.settings["gate"] == "custom" else None
        return AtlasAutoencoder.from_pretrained(self.path, gate=gate)

    def restore_rank(self, layer: AtlasAutoencoder, optimizer: torch.optim.Optimizer, rank: int) -> None:
        """Restore all but the layer's state dict, which must have been loaded already."""
        for name, tensor in _tensors_of_rank(layer).items():
            if name in self.tensors:  # format 1 has no usage
                tensor.copy_(self.tensors[name][rank])
        weights = dict(layer.named_parameters())
        for name, tensor in self.tensors.items():
            if name.startswith("optimizer."):
                _, key, owner = name.split(".", 2)
                optimizer.state[weights[owner]][key] = tensor.to(weights[owner].device)


def _tensors_of_rank(layer: AtlasAutoencoder) -> dict[str, Tensor]:
    """The tensors that differ between ranks: the usage counts and the tracker's exact state.

    The layer's state dict would not do. It leaves the first out, and rounds the second.
    """
    tensors = {f"usage.{name}": counts for name, counts in layer._usage_state().items()}
    if layer.overlap is not None:
        for name, attribute in formats.TRACKER_TENSORS.items():
            tensors[name] = getattr(layer.overlap, attribute)
    return tensors


def _checksum(tensors: dict[str, Tensor], record: str) -> str:
    return checksum({**tensors, "record": torch.frombuffer(bytearray(record.encode()), dtype=torch.uint8)})


def _read(path: Path) -> Checkpoint:
    with open_tensors(path / _RUN) as file:
        tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        metadata = file.metadata() or {}
    if metadata.get("format_version") not in [str(version) for version in formats.SETTINGS]:
        raise ValueError(f"{path / _RUN} has a format that this fastatlas cannot resume. Upgrade fastatlas.")
    if metadata.get("sha256") != _checksum(tensors, metadata.get("record", "{}")):
        raise ValueError(f"{path / _RUN} is damaged: it does not match the checksum that was saved with it")
    version = int(metadata["format_version"])
    return Checkpoint(path, version, formats.read_record(version, json.loads(metadata["record"])), tensors)


class RunFolder:
    """The folder of a run's checkpoints. All ranks call its methods together, and rank 0 writes."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.ranks = ranks

    def read_latest(self) -> Checkpoint | None:
        with self.ranks.together():
            if (self.folder / _RUN).exists():
                raise ValueError(
                    f"checkpoint_dir must be a run's folder, such as {self.folder.parent}, got one of its "
                    f"checkpoints, {self.folder.name}"
                )
            step = max(self._steps(), default=0)
            latest = _read(self._path(step)) if step else None
        if set(self.ranks.each(step)) != {step}:
            raise ValueError(
                f"checkpoint_dir must be one folder that all ranks share, got {self.folder} on one"
            )
        return latest

    def save(
        self, layer: AtlasAutoencoder, optimizer: torch.optim.Optimizer, data: DataFingerprint, record: Record
    ) -> None:
        own = {**_tensors_of_rank(layer), "data.n_rows": torch.tensor(data.n_rows), "data.sums": data.sums}
        tensors = {name: self.ranks.stacked(tensor).cpu() for name, tensor in own.items()}

        # A copy that shares the weights, since syncing and saving the tracker would change the run's own.
        twin = copy.deepcopy(layer, {id(weight): weight for weight in layer.parameters()})
        if twin.overlap is not None and self.ranks.size > 1:
            twin.overlap.sync()

        with self.ranks.together():
            if self.ranks.rank == 0:
                for owner, weight in layer.named_parameters():
                    for key, value in optimizer.state.get(weight, {}).items():
                        tensors[f"optimizer.{key}.{owner}"] = value.cpu()
                self._write(twin, tensors, record)
        self.tidy()

    def tidy(self) -> None:
        """Delete all checkpoints but the latest, and what a killed run left half written or half deleted."""
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError):  # a finished run may lie in a read-only folder
                for step in self._steps()[:-1]:
                    remove_folder(self._path(step))
            remove_scratch(self.folder)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{9})", path.parent.name) for path in self.folder.glob(f"*/{_RUN}"))
        return sorted(int(name[1]) for name in names if name)

    def _write(self, layer: AtlasAutoencoder, tensors: dict[str, Tensor], record: Record) -> None:
        text = json.dumps(record.to_json())
        metadata = {"format_version": str(formats.LATEST), "record": text, "sha256": _checksum(tensors, text)}
        earlier = self._steps()
        path = self._path(record.progress.step)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            remove_scratch(self.folder)
            with staged(path) as stage:
                layer.save_pretrained(stage)
                write_tensors(stage / _RUN, tensors, metadata)
        except OSError as error:
            intact = f" {self._path(earlier[-1])} is intact, and the same call resumes." if earlier else ""
            raise OSError(f"could not write the checkpoint {path} ({error}).{intact}") from error
