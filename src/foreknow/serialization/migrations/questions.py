"""Format 1 to format 2 for `answer`."""

from typing import Any

from foreknow.serialization.migrations.networks import migrate_text_encoder
from foreknow.serialization.state import JsonObject, ModelState

# For each method, the new name of each dot-separated part of a tensor's key.
_TENSOR_KEY_PARTS = {
    "follow": {
        "words": "token_projection",
        "reader": "question_lstm",
        "sides": "directions",
        "whole": "gate_and_length_head",
        "focus": "attention_queries",
        "named": "name_projection",
        "own": "relation_embeddings",
        "forwards": "direction_head",
        "rest": "hop_head",
        "back": "return_head",
        "looks": "surface_weights",
        "mention": "mention_projection",
        "flags": "flag_embeddings",
        "roles": "role_embeddings",
        "stated": "relation_hop_parameters",
        "mentions": "mention_vectors",
    },
    "graftnet": {
        "words": "token_projection",
        "entities": "entity_embeddings",
        "relations": "relation_embeddings",
        "question_reader": "question_lstm",
        "passage_reader": "passage_lstm",
        "sides": "directions",
        "score": "answer_head",
        "relation": "relation_projection",
        "source": "source_projection",
        "asked": "mention_query",
        "entity": "entity_update",
        "question": "question_update",
        "joined": "entity_to_text",
        "reader": "passage_lstm",
    },
}


def _migrate_reasoner(method: str, network: JsonObject) -> JsonObject:
    reasoner = {
        "method": method,
        "sources": network["sources"],
        "relations": network["relations"],
        "hop_count": network["hops"],
    }
    if method == "graftnet":
        reasoner["entities"] = network["entities"]
        reasoner["max_retrieved_entities"], reasoner["max_retrieved_passages"] = network["retrieved"]
    return reasoner


def migrate_answer(state: ModelState[Any]) -> None:
    """Rename the manifest's and the networks' keys, and divide the files "knowledge" into "graph" and "corpus"."""
    root = state.manifest
    method = root["task"]["method"]
    model = root["model"]
    state.manifest = {
        "encoder": migrate_text_encoder(),
        "reasoners": [_migrate_reasoner(method, network) for network in root["networks"]],
        "template_words": model["wording"],
        "extra_names": model["wanted"],
        "supported_cues": model["learned_cues"],
        "calibration_weights": model["scale"],
        "has_question_hashes": False,
    }
    state.report = model["report"]
    state.is_updated = True  # Format 1 does not record updates, and this value protects the model from overwriting.

    names = state.documents.pop("knowledge")
    arrays = state.tensors.pop("knowledge")
    state.documents["graph"] = {key: names[key] for key in ("entities", "relations", "aliases")}
    state.tensors["graph"] = {"triples": arrays["facts"]}
    state.documents["corpus"] = {"entities": names["names_in_passages"], "passages": names["passages"]}
    state.tensors["corpus"] = {"links": arrays["links"]}

    new_parts = _TENSOR_KEY_PARTS[method]
    for index in range(len(root["networks"])):
        state.tensors[f"network-{index}"] = {
            ".".join(new_parts.get(part, part) for part in key.split(".")): tensor
            for key, tensor in state.tensors[f"network-{index}"].items()
        }
