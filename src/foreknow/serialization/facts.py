"""Facts in a model directory: their names as JSON, and their indices as safetensors."""

from typing import Any

import torch

from foreknow.data.facts import Facts
from foreknow.serialization.state import ModelState


def store_facts(state: ModelState[Any], facts: Facts) -> None:
    """Add `facts` to `state`, as `graph.json` and `graph.safetensors`."""
    state.documents["graph"] = {"entities": facts.entities, "relations": facts.relations, "aliases": facts.aliases}
    state.tensors["graph"] = {"triples": torch.from_numpy(facts.triples.astype("int32", order="C"))}


def restore_facts(state: ModelState[Any]) -> Facts:
    """Return the facts that `store_facts` added to `state`."""
    names = state.documents["graph"]
    triples = state.tensors["graph"]["triples"].numpy().astype("int64")
    return Facts(names["entities"], names["relations"], triples, list(map(tuple, names["aliases"])))
