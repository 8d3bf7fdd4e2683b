"""The module that `insert` puts into a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastatlas import _checks
from fastatlas.layer import AtlasAutoencoder
from fastatlas.models import _splicing
from fastatlas.models._following import Follower, Visit
from fastatlas.models.channels.checking import check_channel_dim
from fastatlas.models.hooks.interception import Method

CHILD_NAME = "inserted_atlas"  # its name in the module whose output it changes, and so in the state dict

# Follows the calls of all models that hold an inserted atlas. With one for all, no part of a model needs a
# reference to the rest, so a part can be copied, pickled or called alone.
FOLLOWER = Follower(mask=None, token_ids=False, model_takes_masks=False)

_ADVICE = (
    "Insert the atlas with skip_padding=False, or set that attribute of the inserted module. "
    "The padding then goes through the layer like any other row."
)


class Settings(NamedTuple):
    """How an atlas sits in a model. These are `insert`'s arguments."""

    mode: str
    channel_dim: int | None
    skip_padding: bool

    def checked(self) -> "Settings":
        _checks.one_of("mode", self.mode, ("blend", "replace"))
        if not isinstance(self.skip_padding, bool):
            raise TypeError(f"skip_padding must be a bool, got {type(self.skip_padding).__name__}")
        return self._replace(channel_dim=check_channel_dim(self.channel_dim))


class InsertedAtlas(nn.Module):
    """An atlas inside a model, as `insert` returns it. The model runs it on the output of one module.

    Left to an optimizer, `share` tends to stay near 0, and the model then bypasses the atlas. So freeze it,
    and raise it yourself as you train.

    Attributes:
        layer: the `AtlasAutoencoder`.
        share: how far the output moves from the module's own (0) to the layer's (1), as a tensor `[1]`. In
            mode "blend" it is a parameter, which starts at 0. In mode "replace" it is always 1.
        skip_padding: whether padding passes through unchanged. You may set it.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
        >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
        >>> inserted = fastatlas.insert(model, "0", layer)
        >>> inserted.share.requires_grad_(False).fill_(0.5).item()
        0.5
    """

    share: Tensor

    def __init__(self, layer: AtlasAutoencoder, settings: Settings) -> None:
        super().__init__()
        self.layer = layer
        self._mode, self._channel_dim, self.skip_padding = settings
        if self.mode == "blend":  # FSDP cannot shard a parameter that has no dimension
            self.share = nn.Parameter(layer.enc_weight.new_zeros(1))
        else:
            self.register_buffer("share", layer.enc_weight.new_ones(1))

    @property
    def mode(self) -> str:
        """How the layer's output enters the model. It is fixed by `insert`.

        Returns:
            "blend" or "replace".

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
            >>> inserted = fastatlas.insert(model, "0", layer, mode="replace")
            >>> inserted.mode
            'replace'
        """
        return self._mode

    @property
    def channel_dim(self) -> int | None:
        """The dimension of the module's output along which a row lies. It is fixed by `insert`.

        Returns:
            That dimension, or None for the default, which is the last one.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, kernel_size=3))
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
            >>> fastatlas.insert(model, "0", layer, channel_dim=1).channel_dim
            1
        """
        return self._channel_dim

    @property
    def _settings(self) -> Settings:
        return Settings(self.mode, self.channel_dim, self.skip_padding)

    def reset_parameters(self) -> None:
        """Set `share` to its first value. The layer has its own `reset_parameters`.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
            >>> inserted = fastatlas.insert(model, "0", layer)
            >>> inserted.share.requires_grad_(False).fill_(0.5).item()
            0.5
            >>> inserted.reset_parameters()
            >>> inserted.share.item()
            0.0
        """
        nn.init.constant_(self.share, 0 if self.mode == "blend" else 1)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings._asdict().items())

    def forward(self, activations: Tensor, *_: Any, counted: Tensor | None = None, **__: Any) -> Tensor:
        """Move activations towards the layer's reconstruction of them. The model calls this by itself.

        Args:
            activations: the rows h, `[..., D]`.
            counted: bool flags `[...]`, true for the rows to change. By default, all rows are changed but
                those that lie far beyond the layer's data.

        Returns:
            The rows `h + share * (layer(h) - h)`, in the shape and dtype of h.

        Example:
            >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
            >>> layer = fastatlas.AtlasAutoencoder(8, n_charts=4, chart_dim=2)
            >>> inserted = fastatlas.insert(model, "0", layer, mode="replace")
            >>> rows = torch.randn(10, 8)
            >>> torch.allclose(inserted(rows), layer(rows), atol=1e-6)
            True
        """
        if counted is None:
            # A module that runs all its children in turn, as `nn.Sequential` does, calls this one too.
            if FOLLOWER.context is not None:
                return activations
            counted = _splicing.without_far_rows(self.layer, activations, None)
        if self.mode == "replace":
            return _splicing.replaced(self.layer, activations, counted)

        x_hat = _splicing.reconstruct(self.layer, activations, counted)
        # Without `where`, a NaN in the padding would reach the share's gradient.
        change = torch.where(counted[..., None], x_hat - activations, 0)
        return (activations + self.share.to(change.device) * change).to(activations.dtype)


def atlas_of(module: nn.Module) -> InsertedAtlas | None:
    """The atlas that was inserted on this module's output, if there is one."""
    child = module._modules.get(CHILD_NAME)
    return child if isinstance(child, InsertedAtlas) else None


def atlases_in(model: nn.Module) -> list[InsertedAtlas]:
    return [module for module in model.modules() if isinstance(module, InsertedAtlas)]


def visit_target(visit: Visit, forward: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs in place of the `forward` of a module that has an inserted atlas."""
    output = forward(*args, **kwargs)
    inserted = atlas_of(visit.module)
    if inserted is None:  # the user has deleted it
        return output
    label = f"the {type(visit.module).__name__} under an inserted atlas"
    activations, rebuild = visit.split(output, label)
    _splicing.check_width(label, activations, inserted.layer)
    counted = visit.rows(activations, _ADVICE).counted if inserted.skip_padding else None
    counted = _splicing.without_far_rows(inserted.layer, activations, counted)
    # FSDP's mixed precision may cast the atlas's input, and the model needs its own dtype back.
    return rebuild(inserted(activations, counted=counted).to(activations.dtype))
