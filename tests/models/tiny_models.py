"""Any of transformers' model types at a tiny size, with random weights."""

import inspect

import torch
import transformers
from torch import nn

WIDTH, VOCABULARY = 32, 128
_MOST_PARAMETERS = 10_000_000
# Each size, and the names that configs give it.
_SIZES = [
    (WIDTH, "hidden_size n_embd d_model dim emb_dim embed_dim n_embed embedding_size embedding_dim d_embed"),
    (WIDTH, "word_embed_proj_dim attention_hidden_size lru_width projection_dim out_hidden_size"),
    (WIDTH, "intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim dim_ff"),
    (WIDTH, "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size intermediate_size_mlp"),
    (WIDTH, "shared_intermediate_size expert_ffn_hidden_size feed_forward_size dense_intermediate_size"),
    (
        2,
        "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers",
    ),
    (2, "depth num_encoder_layers num_attention_heads n_head n_heads num_heads num_key_value_heads"),
    (2, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads"),
    (2, "num_decoder_attention_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (16, "head_dim d_kv d_head v_head_dim global_head_dim kv_lora_rank q_lora_rank dim_head kv_channels"),
    (16, "linear_key_head_dim linear_value_head_dim mamba_d_head"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state chunk_size mamba_chunk_size"),
    (8, "hidden_size_per_layer_input image_size"),
    (4, "patch_size mamba_n_heads mamba_num_heads"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size"),
    (VOCABULARY, "max_position_embeddings n_positions max_seq_len"),
]
_TINY = {name: size for size, names in _SIZES for name in names.split()}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_OWN_OPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
}


def tiny_options(config):
    """Arguments for the class of `config`, a default one, that make it tiny."""
    names = inspect.signature(type(config)).parameters.keys()
    options = {name: size for name, size in (_TINY | _TOKEN_IDS).items() if name in names}
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    if "layer_types" in names and len(kinds := list(dict.fromkeys(config.layer_types or ()))) == 2:
        options["layer_types"] = kinds  # one layer of each kind
    if "rope_parameters" in names and any(
        family in config.model_type for family in ("qwen2_vl", "qwen2_5_vl")
    ):
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    options |= _OWN_OPTIONS.get(config.model_type, {})
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            options[name] = {"model_type": inner.model_type, **tiny_options(inner)}
    return options


def build(auto_class, model_type, **options):
    """The model in eval mode. Raises if the type cannot be built this small."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_options(config_class()) | options)
    with torch.device("meta"):
        n_parameters = auto_class.from_config(config).num_parameters()
    if n_parameters > _MOST_PARAMETERS:
        raise ValueError(f"it has {n_parameters:,} parameters")
    torch.manual_seed(0)
    return auto_class.from_config(config, dtype=torch.float32).eval()


def first_blocks(model):
    """The name of the first block in each of the model's outermost lists of blocks."""
    names = []
    for name, module in model.named_modules():
        is_list = isinstance(module, nn.ModuleList) and len(module) and any(module[0].children())
        if is_list and not any(name.startswith(outer.removesuffix("0")) for outer in names):
            names.append(f"{name}.0")
    return names
