"""Caches and trains in children that get SIGKILL, until one finishes. A fork spares importing torch."""

import itertools
import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import torch

import fastatlas
from tests.training.helpers import blank, circle, quick, same

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def work(folder):
    batches = iter(circle(600).split(150))
    cache = fastatlas.cache_activations(torch.nn.Identity(), "", batches, folder / "cache", shard_bytes=1)
    layer = blank()
    return layer, quick(layer, cache, steps=24, checkpoint_dir=folder / "run", checkpoint_every=2)


def die_at_a_file_operation(count):
    """Counted from the first new folder, which is where writing starts."""
    counter, started = itertools.count(), []

    def hook(event, _):
        if event == "os.mkdir":
            started.append(True)
        if started and event in FILE_EVENTS and next(counter) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def die_after(seconds):
    signal.signal(signal.SIGVTALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


def main(root):
    unbroken, expected = work(root / "unbroken")
    work(root / "unbroken")  # which imports what resuming needs, for all the children
    folder, rng, kills, caught = root / "killed", random.Random(0), 0, 0
    while True:
        seconds = rng.uniform(0.01, 0.08)
        if (child := os.fork()) == 0:
            try:
                # Ever further into the writing, and now and then at a moment by the clock.
                die_after(seconds) if kills % 4 == 3 else die_at_a_file_operation(4 * kills)
                work(folder)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            break
        assert status == -signal.SIGKILL
        kills, caught = kills + 1, caught + any(folder.glob("run/.fastatlas-*"))
    layer, result = work(folder)
    assert same(layer, unbroken) and result.history == expected.history
    assert [path.name for path in (folder / "run").iterdir()] == ["step-000000024"]
    print(json.dumps({"kills": kills, "caught writing": caught, "resumed from": result.resumed_from}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
