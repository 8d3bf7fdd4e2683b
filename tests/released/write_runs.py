"""Write unfinished runs as a release does: `python tests/released/write_runs.py COMMIT/runs`."""

import contextlib
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import fastatlas

STEPS, SAVED_STEP = 20, 10
# For each run: its data, made from the rows, and its arguments. The others are left at their defaults.
RUNS = {
    "array": (lambda rows: rows, {}),
    "list": (lambda rows: list(rows.split(50)), {"batch_size": 32, "buffer_rows": 256, "lr": 1e-3}),
}


def build():
    return fastatlas.AtlasAutoencoder(3, 8, 1, top_k=3, n_features=4, feature_k=1, track_overlap=True)


def train(layer, name, rows, **options):
    make_data, arguments = RUNS[name]
    return fastatlas.train(layer, make_data(rows), steps=STEPS, progress=False, **arguments, **options)


def interrupt(log):
    if log["step"] > SAVED_STEP:
        raise KeyboardInterrupt


def main(folder):
    torch.manual_seed(0)
    angle = 2 * torch.pi * torch.rand(600)
    rows = torch.stack([angle.cos(), angle.sin(), angle.sin() ** 2], 1) + 0.01 * torch.randn(600, 3)
    folder.mkdir(parents=True)
    save_file({"rows": rows}, folder / "rows.safetensors")
    for name in RUNS:
        saving = {"checkpoint_dir": folder / name, "checkpoint_every": SAVED_STEP, "log_every": 4}
        with contextlib.suppress(KeyboardInterrupt):
            train(build(), name, rows, on_log=interrupt, **saving)
        train(unbroken := build(), name, rows)
        save_file(unbroken.state_dict(), folder / f"{name}-finished.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
