"""A layer's `save_pretrained` and `from_pretrained`. `checkpoint.py` writes and reads the files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas.layer import checkpoint, formats, hub
from fastatlas.layer.gates import BUILT_IN
from fastatlas.layer.tracker import OverlapTracker
from fastatlas.ops.backends import BACKENDS


class PretrainedMixin(nn.Module):
    """Saving and loading for `AtlasAutoencoder`, which has an attribute for each field of its config."""

    gate: nn.Module
    overlap: OverlapTracker | None

    def _arguments(self) -> dict[str, Any]:
        """What would build this layer again, with "custom" for a gate that is the caller's own."""
        derived = {
            "gate": next((name for name, kind in BUILT_IN.items() if isinstance(self.gate, kind)), "custom"),
            "track_overlap": self.overlap is not None,
            "overlap_momentum": None if self.overlap is None else self.overlap.momentum,
        }
        names = formats.FIELDS[formats.LATEST]
        return {name: derived[name] if name in derived else getattr(self, name) for name in names}

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, state_dict: Mapping[str, Tensor] | None = None
    ) -> None:
        """Save the layer to a folder, with its frame, its gate and its tracked overlaps.

        It writes `config.json` and `model.safetensors`. Nothing is pickled, so a custom gate's values are
        saved but not its code. To publish the layer, upload the folder to the Hugging Face Hub.

        Under DDP, if the layer has a tracker, call `layer.overlap.sync()` on every rank first. Otherwise the
        saved overlaps are those of one rank's rows.

        Args:
            folder: where to write. It is created if need be, and its other files stay. A folder that holds
                another library's model is refused.
            state_dict: for a layer that FSDP has sharded, its gathered state dict.

        Raises:
            OSError: if the files cannot be written. The folder is left as it was.

        Example:
            >>> import os
            >>> fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1).save_pretrained("atlas")
            >>> sorted(os.listdir("atlas"))
            ['config.json', 'model.safetensors']
        """
        state = self.state_dict() if state_dict is None else state_dict
        checkpoint.save(type(self), self._arguments(), self.gate, Path(os.path.expanduser(folder)), state)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        gate: nn.Module | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **hub_options: Any,
    ) -> Self:
        """Load a layer that `save_pretrained` wrote, in this release or an earlier one.

        Args:
            folder_or_hub_id: its folder, or the name of a repository on the Hugging Face Hub. A checkpoint's
                folder from `train` works too.
            gate: only for a layer with a custom gate, since the files hold no code. Pass a module that is
                built like that gate. It receives the saved values.
            backend: "auto", "triton", "cpu" or "reference", as for a new layer.
            device: where to put the layer. By default, the CPU.
            dtype: the parameters' dtype. By default, the saved one.
            **hub_options: `revision`, `token`, `cache_dir`, `local_files_only` or `force_download`, for
                `huggingface_hub`.

        Returns:
            The layer, in eval mode.

        Raises:
            ValueError: if a file is damaged or in a newer format, or the two files do not belong together.

        Example:
            >>> fastatlas.AtlasAutoencoder(dim=3, n_charts=8, chart_dim=1).save_pretrained("atlas")
            >>> fastatlas.AtlasAutoencoder.from_pretrained("atlas").n_charts
            8
        """
        _checks.one_of("backend", backend, BACKENDS)
        layer = checkpoint.load(cls, hub.locate(folder_or_hub_id, hub_options), gate, backend)
        return layer.to(device=device, dtype=dtype).eval()
