"""A model's activations on disk: `cache.json`, and safetensors shards of whole batches."""

from fastatlas.models.cache.files import Shard
from fastatlas.models.cache.reading import ActivationCache
from fastatlas.models.cache.writing import cache_activations

__all__ = ["ActivationCache", "Shard", "cache_activations"]
