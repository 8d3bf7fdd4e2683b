"""A run on disk. Each checkpoint is a folder `step-N` that appears whole, by one rename.

It is the layer as from `save_pretrained`, and `run.safetensors`: the optimizer, each rank's own tensors, and
a JSON record.
"""

import contextlib
import copy
import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas._folders import checksum, open_tensors, remove_folder, remove_scratch, staged, write_tensors
from fastatlas.layer import AtlasAutoencoder
from fastatlas.training import formats
from fastatlas.training.metrics import Log
from fastatlas.training.ranks import Ranks

_RUN = "run.safetensors"
_MARK_TOLERANCE = 0.05  # a model on a GPU need not repeat its activations exactly


class Progress(NamedTuple):
    step: int
    rows: int
    finished: bool
    history: list[Log]


def mark_of(rows: Tensor) -> Tensor:
    """[2, D], by which to know these rows again: their mean, and a fixed mixture of their differences."""
    rows = rows.cpu().double()
    mean = rows.sum(0) / max(len(rows), 1)
    return torch.stack([mean, torch.arange(len(rows), device="cpu").double().cos() @ (rows - mean)])


def _tracked(layer: AtlasAutoencoder) -> dict[str, Tensor]:
    """The tracker's tensors as they are. Its state dict rounds them, which a checkpoint must not do."""
    if layer.overlap is None:
        return {}
    return {name: getattr(layer.overlap, attribute) for name, attribute in formats.TRACKER_TENSORS.items()}


def _seal(tensors: dict[str, Tensor], record: str) -> str:
    return checksum({**tensors, "record": torch.frombuffer(bytearray(record.encode()), dtype=torch.uint8)})


class Checkpoints:
    """The checkpoints in `folder`. `progress` is the latest one's, if there is one."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.ranks = folder, ranks
        self.settings: dict[str, Any] = {}
        self.progress: Progress | None = None
        self._tensors: dict[str, Tensor] = {}
        with ranks.together():
            if (folder / _RUN).exists():
                raise ValueError(
                    f"checkpoint_dir must be a run's folder, such as {folder.parent}, got one of its "
                    f"checkpoints, {folder.name}"
                )
            steps = self._steps()
            if steps:
                self._read(steps[-1])
        if ranks.each(latest := steps[-1:] or [0]) != [latest] * ranks.size:
            raise ValueError(f"checkpoint_dir must be one folder that all ranks share, got {folder} on one")

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{9})", path.parent.name) for path in self.folder.glob(f"*/{_RUN}"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"

    def _read(self, step: int) -> None:
        path = self.path(step) / _RUN
        with open_tensors(path) as file:
            self._tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            metadata = file.metadata() or {}
        if metadata.get("format_version") not in map(str, formats.SETTINGS):
            raise ValueError(f"{path} has a format that this fastatlas cannot resume. Upgrade fastatlas.")
        if metadata.get("sha256") != _seal(self._tensors, metadata.get("record", "{}")):
            raise ValueError(f"{path} is damaged: it does not match the checksum that was saved with it")
        record = json.loads(metadata["record"])
        self.settings = record["settings"]
        self.progress = Progress(**record["progress"])

    def defaults_in_use(self) -> dict[str, Any]:
        """The saved run's settings that were at the defaults of their day."""
        if self.progress is None:
            return {}
        defaults = formats.format_1_defaults(self.settings)
        return {name: value for name, value in defaults.items() if self.settings[name] == value}

    def check_settings(self, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Raise unless the saved run has these `settings`. One that it predates must have its default."""
        if self.progress is not None:
            constructor = inspect.signature(AtlasAutoencoder).parameters
            saved = (
                {name: argument.default for name, argument in constructor.items()} | defaults | self.settings
            )
            for name, value in settings.items():
                if saved[name] != value:
                    raise self._refusal(self.progress.step, f"with {name} = {saved[name]!r}, got {value!r}")
        self.settings = {name: settings[name] for name in formats.SETTINGS[formats.LATEST]}

    def _refusal(self, step: int, difference: str) -> ValueError:
        return ValueError(
            f"checkpoint_dir holds a run {difference}. Repeat that run's call to resume it, or use another "
            f"folder; AtlasAutoencoder.from_pretrained({str(self.path(step))!r}) opens its layer."
        )

    def check_data(self, name: str, mark: Tensor, last_step: int | None = None) -> None:
        """Raise unless `mark` is the one that was saved under this name, and the data goes on."""
        assert self.progress is not None
        with self.ranks.together():
            saved = self._tensors[f"mark.{name}"][self.ranks.rank]
            has_ended = last_step is not None and last_step <= self.progress.step
            if has_ended or ((mark - saved).norm(dim=1) > _MARK_TOLERANCE * saved.norm(dim=1)).any():
                raise self._refusal(self.progress.step, "on other data, or on the same in another order")

    def restore(self, layer: AtlasAutoencoder, optimizer: torch.optim.Optimizer) -> None:
        assert self.progress is not None
        gate = copy.deepcopy(layer.gate) if self.settings["gate"] == "custom" else None
        with self.ranks.together():
            saved = AtlasAutoencoder.from_pretrained(self.path(self.progress.step), gate=gate)
        layer.load_state_dict(saved.state_dict())
        for name, tensor in _tracked(layer).items():
            tensor.copy_(self._tensors[name][self.ranks.rank])
        weights = dict(layer.named_parameters())
        for name, tensor in self._tensors.items():
            if name.startswith("optimizer."):
                _, key, owner = name.split(".", 2)
                optimizer.state[weights[owner]][key] = tensor.to(weights[owner].device)
        self._tensors = {}
        if self.ranks.rank == 0:
            self._tidy()

    def _tidy(self) -> None:
        """Delete all but the latest, and what a killed run left half written or half deleted."""
        with contextlib.suppress(OSError):  # a finished run may lie in a read-only folder
            for step in self._steps()[:-1]:
                remove_folder(self.path(step))
        remove_scratch(self.folder)

    def save(
        self,
        layer: AtlasAutoencoder,
        optimizer: torch.optim.Optimizer,
        progress: Progress,
        marks: dict[str, Tensor],
    ) -> None:
        own = {**_tracked(layer), **{f"mark.{name}": mark for name, mark in marks.items()}}
        tensors = {name: self.ranks.stacked(tensor).cpu() for name, tensor in own.items()}
        weights: dict[str, nn.Parameter] = dict(layer.named_parameters())
        twin = copy.deepcopy(layer, {id(weight): weight for weight in weights.values()})
        if twin.overlap is not None and self.ranks.size > 1:
            twin.overlap.sync()
        with self.ranks.together():
            if self.ranks.rank == 0:
                for owner, weight in weights.items():
                    state = optimizer.state.get(weight, {})
                    tensors |= {f"optimizer.{key}.{owner}": value.cpu() for key, value in state.items()}
                self._write(twin, tensors, progress)

    def _write(self, layer: AtlasAutoencoder, tensors: dict[str, Tensor], progress: Progress) -> None:
        record = json.dumps({"settings": self.settings, "progress": progress._asdict()})
        metadata = {"format_version": str(formats.LATEST), "record": record}
        earlier, path = self._steps(), self.path(progress.step)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            remove_scratch(self.folder)
            with staged(path) as stage:
                layer.save_pretrained(stage)
                write_tensors(stage / _RUN, tensors, {**metadata, "sha256": _seal(tensors, record)})
        except OSError as error:
            intact = f" {self.path(earlier[-1])} is intact, and the same call resumes." if earlier else ""
            raise OSError(f"could not write the checkpoint {path} ({error}).{intact}") from error
        self._tidy()
