"""The whole job on SmolLM2 with no `mask=` anywhere, beside the same job with `after_first_token`.

python -m benchmarks.models.no_mask [--backend cpu]

The text is Python's own documentation (`pydoc_data.topics`, by the Python Software Foundation).
"""

import argparse
import contextlib
import json
import tempfile
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor

import fastatlas
from benchmarks import docs, machine

MODEL, MODULE = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.14"
MAX_LENGTH, BATCH_SIZE, N_BATCHES, N_HELD_OUT_BATCHES, STEPS = 128, 8, 48, 6, 400
PROMPTS = ["The while statement is used", "A class definition"]


def load_batches(tokenizer: transformers.PreTrainedTokenizerBase) -> list[transformers.BatchEncoding]:
    """Padded batches of paragraphs, in a random order."""
    paragraphs = dict.fromkeys(
        " ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")
    )
    texts = [paragraph for paragraph in paragraphs if len(paragraph) > 300]
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(1))
    options = {"max_length": MAX_LENGTH, "truncation": True, "padding": True, "return_tensors": "pt"}
    return [tokenizer([texts[i] for i in part], **options) for part in order.split(BATCH_SIZE)]


@torch.no_grad()
def next_token_loss(model: transformers.PreTrainedModel, batches: list[transformers.BatchEncoding]) -> float:
    losses: list[Tensor] = []
    for batch in batches:
        batch = batch.to(model.device)
        logits, counts = model(**batch).logits[:, :-1], batch.attention_mask[:, 1:].bool()
        targets = batch.input_ids[:, 1:]
        losses.append(torch.nn.functional.cross_entropy(logits[counts], targets[counts], reduction="none"))
    return float(torch.cat(losses).mean())


def continuations(
    model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase
) -> list[str]:
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    tokens = model.generate(**batch, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "triton"], default="cpu")
    backend = parser.parse_args().backend
    device = "cuda" if backend == "triton" else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batches = load_batches(tokenizer)
    held_out, batches = batches[:N_HELD_OUT_BATCHES], batches[N_HELD_OUT_BATCHES:][:N_BATCHES]

    layers, n_rows = {}, {}
    masks = {"no mask": None, "`after_first_token`": fastatlas.after_first_token}
    for name, mask in masks.items():
        with tempfile.TemporaryDirectory() as folder:
            cache = fastatlas.cache_activations(model, MODULE, batches, folder, mask=mask)
            layers[name] = fastatlas.AtlasAutoencoder(
                cache.dim, 64, 8, top_k=2, n_features=1024, feature_k=32, backend=backend, device=device
            )
            fastatlas.train(layers[name], cache, steps=STEPS)
            n_rows[name] = cache.n_rows

    results = []
    for trained, spliced in [(None, None), *((name, name) for name in masks), tuple(reversed(masks))]:
        with contextlib.ExitStack() as stack:
            if trained is not None and spliced is not None:
                splice = fastatlas.attach(model, MODULE, layers[trained], mode="replace", mask=masks[spliced])
                stack.enter_context(splice)
            loss = next_token_loss(model, held_out)
            results.append(
                {
                    "trained": trained,
                    "spliced": spliced,
                    "loss": loss,
                    "continuations": continuations(model, tokenizer),
                }
            )

    where = machine.describe()
    record = {"machine": where, "backend": backend, "n_rows": n_rows, "results": results}
    (machine.RESULTS / "no-mask.json").write_text(json.dumps(record, indent=1) + "\n")
    lines = [(row["trained"] or "no atlas", row["spliced"] or "", f"{row['loss']:.3f}") for row in results]
    text = (
        f"{docs.table(['Trained with', 'Spliced with', 'Next-token loss'], lines)}\n\n"
        f"One seed, {n_rows['no mask']:,} rows to train on and {N_HELD_OUT_BATCHES * BATCH_SIZE} other "
        f"paragraphs to score. Measured with the `{backend}` backend on {where['hardware']}, "
        f"torch {where['torch']}."
    )
    print(text)
    docs.replace_section("no-mask", text)


if __name__ == "__main__":
    main()
