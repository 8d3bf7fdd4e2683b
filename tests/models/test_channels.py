"""`channel_dim`, and the refusal of a convolutional map without it. All sizes are equal: no shape tells."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastatlas import AtlasAutoencoder, attach, cache_activations, collect

C = 4
REFUSAL = "convolutional map.*channel_dim=1"


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.inner)


def conv(channels=C):
    return nn.Conv2d(C, channels, 3, padding=1)


def channels_last(x):
    return x.permute(0, 2, 3, 1).contiguous()


def convnext_block(x, depthwise, norm, linear):
    return x + linear(norm(channels_last(depthwise(x)))).permute(0, 3, 1, 2)


def shuffled(x):
    return x.view(C, 2, 2, C, C).transpose(1, 2).reshape(C, C, C, C)


def heads(x):
    return x.flatten(2).unflatten(1, (2, 2)).mT


# The number of dimensions of the input, and the modules that follow one another.
MAPS = {
    "conv1d": (3, lambda: [nn.Conv1d(C, C, 1)]),
    "conv2d": (4, lambda: [conv()]),
    "conv3d": (5, lambda: [nn.Conv3d(C, C, 1)]),
    "transposed": (4, lambda: [nn.ConvTranspose2d(C, C, 1)]),
    "functional": (4, lambda: [Apply(lambda x: nn.functional.conv2d(x, torch.ones(C, C, 1, 1)))]),
    "relu": (4, lambda: [conv(), nn.ReLU(inplace=True)]),
    "batch norm": (3, lambda: [nn.BatchNorm1d(C)]),
    "group norm": (4, lambda: [conv(), nn.GroupNorm(2, C), nn.SiLU()]),
    "layer norm": (4, lambda: [conv(), nn.LayerNorm([C, C, C])]),
    "pooled": (4, lambda: [conv(), nn.AdaptiveAvgPool2d(1)]),
    "flattened": (4, lambda: [conv(), nn.Flatten(2)]),
    "residual": (4, lambda: [Apply(lambda x, inner: (x + inner(x)).relu(), conv())]),
    "joined": (4, lambda: [Apply(lambda x, a, b: torch.cat([a(x), b(x)], 1), conv(1), conv(3))]),
    "convnext": (4, lambda: [Apply(convnext_block, conv(), nn.LayerNorm(C), nn.Linear(C, C))]),
    "shuffled": (4, lambda: [conv(), Apply(shuffled)]),
}
ROWS = {
    "channels last": (4, lambda: [conv(), Apply(channels_last), nn.ReLU()]),
    "patches": (4, lambda: [conv(), Apply(lambda x: x.flatten(2).transpose(1, 2))]),
    "frames": (3, lambda: [nn.Conv1d(C, C, 1), Apply(lambda x: x.mT), nn.GELU()]),
    "heads": (3, lambda: [nn.Linear(C, C * C), Apply(lambda x: x.view(C, C, C, C).transpose(1, 2))]),
    "heads of a map": (4, lambda: [conv(), Apply(heads)]),
    "mixed tokens": (3, lambda: [nn.Linear(C, C), Apply(lambda x, mix: x + mix(x), nn.Conv1d(C, C, 1))]),
}


def build(ndim, modules):
    torch.manual_seed(0)
    model = nn.Sequential(*modules()).eval().requires_grad_(False)
    return model, str(len(model) - 1), torch.randn([C] * ndim)


@pytest.mark.parametrize("kind", MAPS)
def test_a_map_needs_channel_dim(kind):
    model, name, x = build(*MAPS[kind])
    with pytest.raises(ValueError, match=REFUSAL):
        list(collect(model, name, [x]))
    for channel_dim in (1, -1):
        expected = model(x).movedim(channel_dim, -1).flatten(0, -2)
        assert torch.equal(*collect(model, name, [x], channel_dim=channel_dim), expected)


@pytest.mark.parametrize("kind", ROWS)
def test_rows_along_the_last_dimension_need_none(kind):
    model, name, x = build(*ROWS[kind])
    assert torch.equal(*collect(model, name, [x]), model(x).flatten(0, -2))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_any_dimension_of_any_shape_can_hold_the_channels(shape, data):
    channel_dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    model, x = nn.Identity(), torch.randn(shape)
    rows = x.movedim(channel_dim, -1)
    layer = AtlasAutoencoder(rows.shape[-1], 2, 1, decoder_activation="identity")
    assert torch.equal(*collect(model, "", [x], channel_dim=channel_dim), rows.reshape(-1, layer.dim))
    with attach(model, "", layer, mode="replace", channel_dim=channel_dim):
        torch.testing.assert_close(model(x), layer(rows).movedim(-1, channel_dim))


def test_a_resnet_and_a_vision_transformer():
    pixels = torch.randn(2, 3, 32, 32)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    resnet = transformers.ResNetModel(config)
    with pytest.raises(ValueError, match=REFUSAL):
        list(collect(resnet, "encoder.stages.0", [pixels]))
    assert next(iter(collect(resnet, "encoder.stages.0", [pixels], channel_dim=1))).shape == (2 * 8 * 8, 8)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 4, "image_size": 32}
    vit = transformers.ViTModel(transformers.ViTConfig(hidden_size=4, **sizes))
    assert next(iter(collect(vit, "embeddings.patch_embeddings", [pixels]))).shape == (2 * 4, 4)


def test_a_splice_keeps_the_maps_strides_and_passes_gradients():
    model = nn.Sequential(conv(), Apply(lambda x: x.view(len(x), -1)))
    layer, x = AtlasAutoencoder(C, 3, 2, decoder_activation="identity"), torch.randn(2, C, 3, C)
    with pytest.raises(ValueError, match=REFUSAL), attach(model, "0", layer):
        model(x)
    with attach(model, "0", layer, mode="replace", channel_dim=-3):
        found = model(x)
    expected = layer(channels_last(model[0](x))).permute(0, 3, 1, 2).flatten(1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (found, expected)))


@pytest.mark.slow
def test_compiled():
    torch.compiler.reset()
    layer = AtlasAutoencoder(C, 3, 2, decoder_activation="identity")
    model, name, x = build(*MAPS["relu"])
    expected = layer(channels_last(model(x))).permute(0, 3, 1, 2)
    with attach(model, name, layer, mode="replace", channel_dim=1):
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)
    with attach(model, name, layer), pytest.raises(torch._dynamo.exc.Unsupported, match="convolutional map"):
        torch.compile(model, fullgraph=True, backend="eager")(x)


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 5, 1)

    def forward(self, x, attention_mask):
        return self.conv(x)


def test_padding_along_a_signal_is_left_out():
    model, x = Signals(), torch.randn(2, 3, 5)
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    assert torch.equal(*collect(model, "conv", [(x, mask)], channel_dim=1), model.conv(x).mT[mask])


def test_a_cache_has_a_sequence_for_each_image(tmp_path):
    model, name, x = build(*MAPS["conv2d"])
    with pytest.raises(ValueError, match=REFUSAL):
        cache_activations(model, name, [x], tmp_path)
    (shard,) = cache_activations(model, name, [x], tmp_path, channel_dim=1).shards()
    assert torch.equal(shard.rows, model(x).flatten(2)[shard.sequences, :, shard.positions])
    assert cache_activations(model, name, [x], tmp_path, channel_dim=-3).n_rows == C**3
    with pytest.raises(ValueError, match="other rows"):
        cache_activations(model, name, [x], tmp_path, channel_dim=-1)


def test_bad_channel_dim():
    model, name, x = build(*MAPS["conv2d"])
    with pytest.raises(TypeError, match="channel_dim must be an int"):
        collect(model, name, [x], channel_dim=True)
    with pytest.raises(ValueError, match=r"channel_dim must be a dimension.*got 4"):
        list(collect(model, name, [x], channel_dim=4))
