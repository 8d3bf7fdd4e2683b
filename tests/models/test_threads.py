"""A block acts on its own thread's calls and on the work that it starts, and on nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from fastatlas import AtlasAutoencoder, attach, collect, record_losses
from tests.layer.helpers import DIM, make, rows
from tests.models.helpers import IDS, gpt2

WAIT = 30


def adding(model, strength):
    return attach(model, "0", AtlasAutoencoder(4, 2, 1), mode="edit", edit=lambda x: x + strength)


def answer(model):
    return float(model(torch.zeros(1, 4))[0, 0])


def on_a_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join(WAIT)
    return results[0]


@pytest.mark.parametrize("where", ["itself", "a new thread", "a shared pool"])
def test_each_request_gets_its_own_edit_and_a_plain_one_gets_none(where):
    model, together = nn.Sequential(nn.Identity()), threading.Barrier(3)
    originals = threading.Thread.start, ThreadPoolExecutor.submit

    def run():
        together.wait(WAIT)
        if where == "a shared pool":
            result = workers.submit(answer, model).result(WAIT)
        else:
            result = answer(model) if where == "itself" else on_a_new_thread(lambda: answer(model))
        together.wait(WAIT)
        return result

    def request(strength):
        if not strength:
            return run()
        with adding(model, strength):
            return run()

    with ThreadPoolExecutor(3) as server, ThreadPoolExecutor(1) as workers:
        assert list(server.map(request, (1.0, 0.0, 10.0))) == [1.0, 0.0, 10.0]
    assert not any("forward" in vars(module) for module in model.modules())
    assert (threading.Thread.start, ThreadPoolExecutor.submit) == originals


def test_generate_with_a_streamer_runs_inside_the_block():
    class Numbers:
        def decode(self, ids, **_):
            return "".join(f"{token} " for token in ids)

    model, layer = gpt2(), make()
    options = {"inputs": IDS[:1], "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    streamer = transformers.TextIteratorStreamer(Numbers(), timeout=WAIT)
    with attach(model, "transformer.h.1", layer, mode="edit", edit=torch.neg):
        expected = model.generate(**options)[0].tolist()
        thread = threading.Thread(target=model.generate, kwargs=options | {"streamer": streamer})
        thread.start()
        streamed = [int(word) for word in "".join(streamer).split()]
        thread.join(WAIT)
    assert streamed == expected != model.generate(**options)[0].tolist()


def test_two_threads_collect_their_own_rows():
    together = threading.Barrier(2)

    class Meeting(nn.Module):
        def forward(self, x):
            together.wait(WAIT)
            return x

    model, batches = nn.Sequential(Meeting(), nn.Identity()), [rows(3), rows(5, seed=1)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: torch.cat(list(collect(model, "1", [x, x]))), batches))
    assert all(torch.equal(own, x.repeat(2, 1)) for own, x in zip(found, batches, strict=True))


def test_two_threads_record_their_own_losses():
    model, together = nn.Sequential(make().eval()), threading.Barrier(2)

    def loss(x, wait=True):
        with record_losses(model) as record:
            together.wait(WAIT) if wait else None
            model(x)
            together.wait(WAIT) if wait else None
        return record.total.item()

    batches = [rows(3), 2 * rows(5, seed=1)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(loss, batches)) == [loss(x, wait=False) for x in batches]


def test_a_block_that_only_saw_another_threads_calls_says_so():
    model, is_open = nn.Sequential(nn.Linear(DIM, DIM)), threading.Event()
    thread = threading.Thread(target=lambda: is_open.wait(WAIT) and model(rows(3)))
    thread.start()
    with pytest.warns(UserWarning, match="did nothing"), attach(model, "0", make()) as tracker:
        is_open.set()
        thread.join(WAIT)
    assert tracker.count == 0
