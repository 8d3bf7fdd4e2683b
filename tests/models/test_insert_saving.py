"""Saving and loading inserted atlases: alone, and through transformers, PEFT and `Trainer`."""

import copy
import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastatlas import insert, load_inserted, record_losses, save_inserted
from tests.layer.helpers import DIM, assert_near, make, rows
from tests.layer.test_distributed import LOOPBACK, ROOT
from tests.models.helpers import IDS, PADDING, gpt2
from tests.models.test_insert import BATCH, NAME, pickled, with_atlas

MANIFEST = "inserted_atlases.json"
pytestmark = pytest.mark.filterwarnings("ignore:The model's inserted atlases")


def logits(model):
    return model.eval()(**BATCH).logits


def lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["c_proj"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def prompt_tuned(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def test_a_round_trip_of_several_atlases(tmp_path):
    model, first = with_atlas(share=0.3, top_k=2, track_overlap=True, n_features=8, feature_k=2)
    insert(model, "transformer.h.0.mlp", first.layer, mode="replace", skip_padding=False)
    insert(model, "transformer.ln_f", make("linear"), mode="replace")
    for _ in range(2):
        save_inserted(nn.DataParallel(model), tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".safetensors"}

    fresh = gpt2()
    loaded = load_inserted(fresh, tmp_path)
    assert torch.equal(logits(fresh), logits(model))
    assert loaded[NAME].layer is loaded["transformer.h.0.mlp"].layer
    assert all(weight.requires_grad for weight in fresh.parameters())

    weight = loaded[NAME].layer.dec_weight
    weight.data.zero_()
    assert load_inserted(fresh, tmp_path)[NAME].layer.dec_weight is weight
    assert torch.equal(logits(fresh), logits(model))


def test_a_custom_gate_is_loaded_into_an_atlas_like_it(tmp_path):
    model, inserted = with_atlas(gate="custom")
    inserted.layer.gate[0].weight.data += 1
    save_inserted(model, tmp_path)
    with pytest.raises(ValueError, match="Insert a layer with such a gate"):
        load_inserted(gpt2(), tmp_path)
    fresh, _ = with_atlas(share=0.0, gate="custom")
    load_inserted(fresh, tmp_path)
    assert torch.equal(logits(fresh), logits(model))


def assert_refused(model, folder, message, **options):
    state = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_inserted(model, folder, **options)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_the_wrong_model_is_refused_and_unchanged(tmp_path):
    model, _ = with_atlas()
    with_atlas("transformer.h.2", model=model)
    save_inserted(model, tmp_path)
    for change in ({"n_embd": 2 * DIM}, {"n_layer": 4}, {"n_layer": 2}):
        other = type(model)(transformers.GPT2Config(**{**model.config.to_dict(), **change}))
        assert_refused(other, tmp_path, "parameters differ")
    assert_refused(other, tmp_path, "must name a submodule", strict=False)
    assert_refused(with_atlas("transformer.h.2", top_k=2)[0], tmp_path, "top_k")

    resized = gpt2()
    resized.resize_token_embeddings(60, mean_resizing=False)
    load_inserted(resized, tmp_path, strict=False)
    assert_near(logits(resized)[..., :50], logits(model))


def test_two_saved_layers_are_not_loaded_into_one(tmp_path):
    save_inserted(with_atlas("transformer.h.2", model=with_atlas()[0])[0], tmp_path)
    model, inserted = with_atlas()
    insert(model, "transformer.h.2", inserted.layer)
    assert_refused(model, tmp_path, "one layer at both")


def test_a_damaged_folder_is_refused(tmp_path):
    assert_refused(gpt2(), tmp_path, "there is no")
    save_inserted(with_atlas()[0], tmp_path)
    fields = json.loads((tmp_path / MANIFEST).read_text())
    (entry,) = fields["atlases"]
    for change, message in [
        ({"format_version": 2}, "Upgrade"),
        ({"atlases": [{}]}, "damaged"),
        ({"atlases": []}, "one or more"),
        ({"atlases": [entry, entry]}, "each once"),
        ({"atlases": [entry | {"share": "1"}]}, "damaged"),
        ({"atlases": [entry | {"layer_folder": ".."}]}, "layer_folder"),
    ]:
        (tmp_path / MANIFEST).write_text(json.dumps(fields | change))
        assert_refused(gpt2(), tmp_path, message)
    (tmp_path / MANIFEST).write_text(json.dumps(fields))
    os.truncate(next(tmp_path.rglob("*.safetensors")), 100)
    assert_refused(gpt2(), tmp_path, "truncated")


def test_a_save_that_fails_at_any_rename_leaves_a_whole_one(tmp_path, monkeypatch):
    old, new = (with_atlas(share=share)[0] for share in (0.2, 0.8))
    new.get_submodule(NAME).inserted_atlas.layer.dec_bias.data += 1
    replace = os.replace
    for n_renames, survivor in enumerate([old, old, old, new]):
        save_inserted(old, tmp_path)
        allowed = iter(range(n_renames))

        def failing(source, target, allowed=allowed):
            if next(allowed, None) is None:
                raise OSError("the disk is full")
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(os, "replace", failing)
            save_inserted(new, tmp_path)
        fresh = gpt2()
        load_inserted(fresh, tmp_path)
        assert torch.equal(logits(fresh), logits(survivor))


@pytest.mark.parametrize("given", ["model", "part"])
def test_save_pretrained_saves_the_atlas_and_says_how_to_load_it(tmp_path, given):
    model = gpt2()
    with_atlas(*((NAME, 0.5, model) if given == "model" else ("h.1", 0.5, model.transformer)))
    with pytest.warns(UserWarning, match="load_inserted"):
        pickled(model).save_pretrained(tmp_path)
    fresh = type(model).from_pretrained(tmp_path)
    load_inserted(fresh, tmp_path)
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize("adapt", [lora, prompt_tuned])
@pytest.mark.parametrize("order", ["atlas first", "adapter first", "into the base model"])
def test_peft_trains_and_saves_it(tmp_path, adapt, order):
    name, base = f"{NAME}.mlp.c_proj", gpt2()
    if order == "atlas first":
        _, inserted = with_atlas(name, model=base)
        model = adapt(base)
    else:
        model = adapt(base)
        _, inserted = with_atlas(name, model=model if order == "adapter first" else base)
    expected = logits(model)
    expected.sum().backward()
    assert all(weight.grad.any() for weight in inserted.parameters())
    assert base.lm_head.weight.grad is None

    with pytest.warns(UserWarning, match="load_inserted"):
        copy.deepcopy(model).save_pretrained(tmp_path)
    fresh = peft.PeftModel.from_pretrained(gpt2(), tmp_path)
    load_inserted(fresh, tmp_path)
    assert_near(logits(fresh), expected)
    if adapt is lora:
        torch.testing.assert_close(logits(model.merge_and_unload()), expected, rtol=1e-3, atol=1e-3)


def test_a_module_that_peft_trains_whole_keeps_its_one_atlas(tmp_path):
    base, inserted = with_atlas("transformer.ln_f")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"])
    model = peft.get_peft_model(base, config)
    logits(model).sum().backward()
    assert all(weight.grad.any() for weight in inserted.parameters())

    inserted.share.data.fill_(0.9)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    fresh = peft.PeftModel.from_pretrained(gpt2(), tmp_path)
    load_inserted(fresh, tmp_path)
    assert_near(logits(fresh), expected)
    assert_near(logits(model.unload()), expected)


def test_an_atlas_inside_a_module_that_peft_copies_is_refused(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["mlp"])
    name = f"{NAME}.mlp.c_proj"
    model, _ = with_atlas(name)
    save_inserted(model, tmp_path)
    with pytest.raises(ValueError, match="modules_to_save"):
        peft.get_peft_model(model, config)

    adapted = peft.get_peft_model(gpt2(), config)
    with pytest.raises(ValueError, match="modules_to_save"):
        with_atlas(name, model=adapted)
    assert_refused(adapted, tmp_path, "modules_to_save")
    plain = logits(adapted)
    with_atlas(f"{NAME}.mlp", model=adapted)
    assert not torch.equal(logits(adapted), plain)


@pytest.mark.parametrize("atlas_first", [True, False])
def test_an_embedding_with_trainable_tokens_keeps_its_atlas(tmp_path, atlas_first):
    name = "transformer.wte"
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, trainable_token_indices=[1])
    model = peft.get_peft_model(with_atlas(name)[0] if atlas_first else gpt2(), config)
    if not atlas_first:
        with_atlas(name, model=model)
    model.save_pretrained(tmp_path)
    fresh = gpt2()
    load_inserted(fresh, tmp_path)
    expected = logits(with_atlas(name)[0])  # a new adapter changes nothing
    assert_near([logits(model), logits(fresh), logits(model.merge_and_unload())], [expected] * 3)


def test_reloading_a_named_adapter_reloads_the_atlas(tmp_path):
    base, inserted = with_atlas(share=0.25)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, config, adapter_name="named")
    model.save_pretrained(tmp_path)
    inserted.share.data.zero_()
    model.load_adapter(str(tmp_path / "named"), "named")  # as `Trainer` resumes
    assert inserted.share == 0.25


def test_the_keys_that_transformers_renames_in_its_files_are_loaded(tmp_path):
    sizes = {"hidden_size": DIM, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralModel(transformers.MixtralConfig(vocab_size=9, num_hidden_layers=2, **sizes))
    atlases = nn.ModuleList(insert(model, f"layers.{n}.mlp", make(track_overlap=True)) for n in range(2))
    atlases[1].share.data.fill_(0.25)
    expected = copy.deepcopy(atlases.state_dict())
    model.save_pretrained(tmp_path)  # where "mlp" is "block_sparse_moe"
    for weight in atlases.parameters():
        weight.data += 1
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), False)  # as `Trainer` resumes
    torch.testing.assert_close(atlases.state_dict(), expected, rtol=0, atol=0)


class AtlasTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        with record_losses(model) as record:
            return super().compute_loss(model, inputs, **options) + 0.01 * record.relative


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [lambda model: model, lora], ids=["whole", "lora"])
def test_trainer_with_checkpointing_resumes(tmp_path, adapt):
    texts = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids}
        for ids, mask in zip(IDS, PADDING, strict=True)
    ]

    def trained(checkpointing=True, resume=None):
        model, inserted = with_atlas(share=0.0, track_overlap=True)
        with_atlas("transformer.h.0.mlp.c_proj", model=model)  # which LoRA adapts
        arguments = transformers.TrainingArguments(
            tmp_path / f"{checkpointing}-{bool(resume)}",
            max_steps=4,
            save_steps=2,
            learning_rate=0.01,
            gradient_checkpointing=checkpointing,
            use_cpu=True,
            disable_tqdm=True,
        )
        AtlasTrainer(adapt(model), arguments, train_dataset=texts).train(resume)
        assert inserted.share != 0
        return inserted.state_dict()

    expected = trained()
    torch.testing.assert_close(trained(checkpointing=False), expected)
    torch.testing.assert_close(trained(resume=str(tmp_path / "True-False/checkpoint-2")), expected)


def test_accelerates_hooks_may_come_and_go():
    accelerate = pytest.importorskip("accelerate")
    model, layer, x = nn.Sequential(nn.Linear(DIM, DIM)), make(), rows(5)
    expected = layer(model(x))
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.ModelHook())
    insert(model, "0", layer, mode="replace")
    assert_near(model(x), expected)
    accelerate.hooks.remove_hook_from_module(model[0])
    assert_near([model(x), copy.deepcopy(model)(x)], [expected, expected])


@pytest.mark.slow
def test_fsdp_trains_a_bfloat16_model_around_a_float32_atlas(tmp_path, monkeypatch):
    for variable, value in LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    model, inserted = with_atlas(model=gpt2().bfloat16())
    (expected,) = torch.autograd.grad(model(**BATCH, labels=IDS).loss, inserted.share)

    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        for module in (inserted, *model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        model(**BATCH, labels=IDS).loss.backward()
        torch.testing.assert_close(inserted.share.grad.full_tensor(), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp(tmp_path):
    command = [sys.executable, "-m", "tests.models.insert_on_ranks"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path], cwd=ROOT, env=os.environ | LOOPBACK) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
