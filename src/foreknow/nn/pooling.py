"""Pooling of token states into one embedding, and the modules that follow it, as sentence-transformers defines them."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from foreknow.nn.pretrained import find_model_file


def pool_tokens(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Pool `states` `(windows, tokens, width)` over the tokens where `mask` is True, to `(windows, width)`."""
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask
    if mode in ("cls", "lasttoken"):
        indices = mask.int().argmax(1) if mode == "cls" else positions.argmax(1)
        return states[torch.arange(len(states), device=states.device), indices]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).max(1).values
    weights = (positions if mode == "weightedmean" else mask).to(states.dtype)[..., None]
    total_weights = weights.sum(1).clamp_min(1)
    return (states * weights).sum(1) / (total_weights.sqrt() if mode == "mean_sqrt_len_tokens" else total_weights)


def pool_windows(vectors: Tensor, sequence_indices: Tensor, token_counts: Tensor, count: int, mode: str) -> Tensor:
    """Combine the pooled `vectors` `(windows, width)` of `count` sequences to `(count, width)`.

    The result is their maximum if `mode` is `"max"`, and otherwise their mean weighted by `token_counts`.
    """
    result = vectors.new_zeros(count, vectors.shape[1])
    if mode == "max":
        indices = sequence_indices[:, None].expand_as(vectors)
        return result.scatter_reduce(0, indices, vectors, "amax", include_self=False)
    totals = token_counts.new_zeros(count).index_add(0, sequence_indices, token_counts)
    weights = token_counts.to(vectors.dtype) / totals[sequence_indices]
    return result.index_add(0, sequence_indices, vectors * weights[:, None])


class _Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        shape = (config["in_features"], config["out_features"])
        self.linear = nn.Linear(*shape, bias=config.get("bias", True))
        path = config.get("activation_function", "torch.nn.Tanh")
        class_name = path.rpartition(".")[2]
        if not path.startswith("torch.") or class_name not in (*nn.modules.activation.__all__, "Identity"):
            raise ValueError(f"The Dense module's activation_function {path!r} is not an activation of torch.nn.")
        self.activation = getattr(nn, class_name)()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if shape[0] == shape[1] else nn.Linear(*shape, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        outputs = self.activation(self.linear(vectors))
        return outputs if self.residual is None else outputs + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class _Normalize(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()

    def forward(self, vectors: Tensor) -> Tensor:
        return normalize(vectors)


_MODULE_CLASSES = {"Dense": _Dense, "LayerNorm": _LayerNorm, "Normalize": _Normalize}


def build_projection(configs: Sequence[Mapping[str, Any]]) -> nn.Sequential:
    """Build the modules of `Conventions.projection`, with random weights."""
    return nn.Sequential(*(_MODULE_CLASSES[config["type"]](config) for config in configs))


def load_declared_weights(projection: nn.Sequential, configs: Sequence[Mapping[str, Any]], name: str) -> None:
    """Load each module's weights from its subdirectory of the sentence-transformers model `name`."""
    for module, config in zip(projection, configs):
        if module.state_dict():
            filename = posixpath.join(config["path"], "model.safetensors")
            if (path := find_model_file(name, filename)) is None:
                raise FileNotFoundError(f"It lacks {filename}, the weights of its {config['type']} module.")
            module.load_state_dict(load_file(path))
