"""distilgpt2's time for a token, plain and with a routed atlas spliced into its residual stream.

python -m benchmarks.models.generation
"""

import contextlib
import json
import statistics
import time
from itertools import pairwise

import torch
import transformers
from torch import Tensor

import fastatlas
from benchmarks import docs, machine
from examples.distilgpt2_setup import MODULE, Experiment

N_CHARTS, CHART_DIM, TOP_K = 1024, 16, 8
PROMPT_TOKENS, NEW_TOKENS, N_PROMPTS = 16, 48, 32


class _Clock(transformers.LogitsProcessor):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter())
        return scores


def token_seconds(
    model: transformers.PreTrainedModel, prompt: Tensor, layer: fastatlas.AtlasAutoencoder | None
) -> float:
    """The median time from one generated token to the next."""
    clock = _Clock()
    with (
        contextlib.nullcontext() if layer is None else fastatlas.attach(model, MODULE, layer, mode="replace")
    ):
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=True,  # greedy text repeats itself, and would keep its charts in the cache
            pad_token_id=model.config.eos_token_id,
            logits_processor=[clock],
        )
    return statistics.median(later - earlier for earlier, later in pairwise(clock.times))


def main() -> None:
    torch.manual_seed(0)
    experiment = Experiment()
    layer = fastatlas.AtlasAutoencoder(experiment.train.shape[1], N_CHARTS, CHART_DIM, top_k=TOP_K).eval()
    layer.initialize(experiment.train)
    # In turn, so that both meet the same load on the machine.
    pairs = [
        [token_seconds(experiment.model, prompt[None, :PROMPT_TOKENS], spliced) for spliced in (None, layer)]
        for prompt in experiment.held_out_tokens[:N_PROMPTS]
    ]
    plain, spliced = map(statistics.median, zip(*pairs, strict=True))
    ratio, where = statistics.median(ours / theirs for theirs, ours in pairs), machine.describe()
    result = {"machine": where, "plain_seconds": plain, "spliced_seconds": spliced, "ratio": ratio}
    (machine.RESULTS / "generation.json").write_text(json.dumps(result, indent=1) + "\n")
    text = (
        f"With {N_CHARTS:,} charts of {CHART_DIM} dimensions and `top_k={TOP_K}` spliced in, distilgpt2 "
        f"takes {ratio:.3f} times as long for a token: {1e3 * spliced:.2f} ms against {1e3 * plain:.2f} ms. "
        f"These are "
        f"medians over {N_PROMPTS} prompts, run in turn, on {where['hardware']}, {where['threads']} threads, "
        f"torch {where['torch']}."
    )
    print(text)
    docs.replace_section("generation", text)


if __name__ == "__main__":
    main()
