"""Put an atlas into distilgpt2 for good: train it, insert it, tune it, save it, and load it in a new process.

python -m examples.insert_atlas FOLDER          (needs `transformers`, and downloads the model)
python -m examples.insert_atlas FOLDER --load   (only loads the atlas and generates)

The model is frozen and in bfloat16, and the atlas is in float32. FOLDER gets the atlas and a picture.
This runs on the CPU, and is slow on one that has no bfloat16 instructions.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastatlas
from examples.distilgpt2_setup import MODEL, MODULE, SEQUENCE_LENGTH, load_documents

N_TEST, N_VALIDATION, N_CACHED = 32, 8, 256  # numbers of sequences
RAMP_STEPS, STEPS_PER_CHECK = 16, 8
PROMPT = "A generator function is"


class Check(NamedTuple):
    """The state of the tuning after some steps. The perplexity is on the validation text."""

    step: int
    share: float
    perplexity: float


@torch.no_grad()
def perplexity(model: nn.Module, tokens: Tensor) -> float:
    losses = [model(ids, labels=ids).loss for ids in tokens.split(2)]
    return float(torch.stack(losses).mean().exp())


def generate(model: nn.Module) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 2, "pad_token_id": tokenizer.eos_token_id}
    return tokenizer.decode(model.generate(**tokenizer(PROMPT, return_tensors="pt"), **options)[0])


def train_layer(model: nn.Module, tokens: Tensor) -> fastatlas.AtlasAutoencoder:
    """Training on cached activations is far cheaper than training through the model, so it comes first."""
    # Of a row's 768 numbers, this keeps 2 charts' weights, their 2 * 32 coordinates, and 32 features' values.
    layer = fastatlas.AtlasAutoencoder(
        768, n_charts=32, chart_dim=32, top_k=2, decoder_activation="identity", n_features=1024, feature_k=32
    )
    with tempfile.TemporaryDirectory() as folder:
        cache = fastatlas.cache_activations(model, MODULE, tokens.split(8), folder)
        fastatlas.train(layer, cache, steps=300, batch_size=512, progress=False)
    return layer


def tune(
    model: nn.Module, inserted: fastatlas.InsertedAtlas, tokens: Tensor, validation: Tensor
) -> list[Check]:
    """Raise the share to 1, and go on until the perplexity is the plain model's again, or the text ends."""
    plain = perplexity(model, validation)  # at a share of 0, the model is the plain one
    checks = [Check(0, 0.0, plain)]
    inserted.share.requires_grad_(False)  # a trained share would stay near 0, and bypass the atlas
    optimizer = torch.optim.Adam(inserted.layer.parameters(), lr=3e-4, fused=True)
    for step, ids in enumerate(tokens.split(2), start=1):
        share = min(step / RAMP_STEPS, 1.0)
        inserted.share.fill_(share)
        with fastatlas.record_losses(model) as record:
            loss = model(ids, labels=ids).loss + 0.01 * record.relative
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        inserted.layer.normalize_features()

        if step % STEPS_PER_CHECK == 0:
            found = perplexity(model, validation)
            checks.append(Check(step, share, found))
            print(f"Step {step}: share {share:.2f}, perplexity {found:.1f} (plain {plain:.1f})", flush=True)
            if share == 1 and found <= plain:
                break
    return checks


def draw(checks: list[Check], on_test: dict[str, float], path: Path) -> None:
    steps, shares, perplexities = zip(*checks, strict=True)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplot_mosaic([["perplexity", "test"], ["share", "test"]], height_ratios=[2, 1])
    axes["perplexity"].plot(steps, perplexities, marker="o")
    axes["perplexity"].axhline(perplexities[0], color="0.5", linestyle="--", label="plain model")
    axes["perplexity"].set(title="While tuning, on the validation text", ylabel="Perplexity")
    axes["perplexity"].legend()
    axes["share"].plot(steps, shares, marker="o")
    axes["share"].set(xlabel="Step", ylabel="Share")

    bars = axes["test"].bar(list(on_test), list(on_test.values()), color=["0.5", "C1", "C0"])
    axes["test"].bar_label(bars, fmt="%.1f", label_type="center", color="white")
    axes["test"].axhline(1.05 * on_test["plain"], color="black", linestyle=":", label="plain + 5%")
    axes["test"].set(title="On the test text", ylabel="Perplexity")
    axes["test"].margins(y=0.15)
    axes["test"].legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--load", action="store_true")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    if options.load:
        fastatlas.load_inserted(model, options.folder)
        print(f"In a new process: {generate(model)!r}")
        return

    torch.manual_seed(0)
    test, validation, tokens = load_documents(N_TEST * SEQUENCE_LENGTH, N_VALIDATION * SEQUENCE_LENGTH)
    test, validation, tokens = test[:N_TEST], validation[:N_VALIDATION], tokens[torch.randperm(len(tokens))]
    model.requires_grad_(False)
    on_test = {"plain": perplexity(model, test)}

    layer = train_layer(model, tokens[:N_CACHED])
    with fastatlas.attach(model, MODULE, layer, mode="replace"):
        on_test["share 1, untuned"] = perplexity(model, test)
    inserted = fastatlas.insert(model, MODULE, layer)
    checks = tune(model, inserted, tokens[N_CACHED:], validation)
    on_test["share 1, tuned"] = perplexity(model, test)
    for name, found in on_test.items():
        print(f"Perplexity on the test text, {name}: {found:.2f} ({found / on_test['plain'] - 1:+.1%})")

    fastatlas.save_inserted(model, options.folder)
    draw(checks, on_test, options.folder / "tuning.png")
    print(f"With the atlas:   {generate(model)!r}", flush=True)
    subprocess.run([sys.executable, "-m", __spec__.name, options.folder, "--load"], check=True)


if __name__ == "__main__":
    main()
