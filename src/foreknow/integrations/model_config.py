"""The outputs and the rules in the config of a Hugging Face model or of its PEFT adapter."""

import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from foreknow.data.outputs import Classes, Labels, Output, Tags
from foreknow.errors import DataError, format_truncated
from foreknow.logic.rules.syntax import RuleSourceManifest

_KEY = "foreknow"
_ADAPTER_CONFIG = "adapter_config.json"


class StoredRules(TypedDict):
    """The entry that `RulesTrainer` adds to a config. Saved models fix its keys."""

    rules: RuleSourceManifest
    confidences: list[float]
    """Of the `?:` rules."""
    method: str
    inputs: list[str] | None
    names: NotRequired[list[str]]
    """Of the outputs."""
    problem_type: NotRequired[str | None]


def _get_adapter_configs(model: nn.Module) -> dict[str, Any]:
    """Return the configs of the active PEFT adapters by name; empty for a model without adapters."""
    if not (configs := getattr(model, "peft_config", None)) or not hasattr(model, "active_adapters"):
        return {}
    active: Any = model.active_adapters  # A method in transformers, and a property in PEFT.
    try:
        return {name: configs[name] for name in (active() if callable(active) else active)}
    except ValueError:  # The adapter has been merged and unloaded.
        return {}


def get_stored_rules(model: nn.Module) -> StoredRules | None:
    """Return what `attach_rules` stored with the adapter or else with the model, if anything."""
    for config in _get_adapter_configs(model).values():
        if stored := (config.auto_mapping or {}).get(_KEY):
            return stored
    return getattr(getattr(model, "config", None), _KEY, None)


def attach_rules(model: nn.Module, stored: StoredRules) -> None:
    """Put `stored` where `save_pretrained` writes it and `from_pretrained` restores it.

    A loaded adapter does not record its directory, and PEFT discards unknown config fields. It does preserve the
    entries of the dict `auto_mapping`.
    """
    setattr(model.config, _KEY, stored)
    for config in _get_adapter_configs(model).values():
        config.auto_mapping = (config.auto_mapping or {}) | {_KEY: stored}


def complete_saved_config(model: Any, directory: Path) -> None:
    """Write the rules to `directory` in the cases where `Trainer` has saved `model` without them."""
    adapters = _get_adapter_configs(model)
    if not adapters and not isinstance(model, PreTrainedModel):
        model.config.save_pretrained(directory)
    for name in adapters:  # PEFT replaces `auto_mapping` for an adapter without a `task_type`.
        path = next(filter(Path.is_file, [directory / name / _ADAPTER_CONFIG, directory / _ADAPTER_CONFIG]), None)
        if path is not None:
            config = json.loads(path.read_bytes())
            config["auto_mapping"] = (config.get("auto_mapping") or {}) | {_KEY: getattr(model.config, _KEY)}
            path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def _get_label_names(config: PretrainedConfig) -> list[str]:
    """Return the name of each output. The keys of `id2label` are strings if it came from JSON."""
    names = {str(key): str(name) for key, name in (config.id2label or {}).items()}
    if set(names) != {str(index) for index in range(len(names))}:
        raise DataError(f"The keys of id2label must be 0 to {len(names) - 1}, got {format_truncated(list(names))}.")
    return [names[str(index)] for index in range(len(names))]


def get_outputs(model: nn.Module, stored: StoredRules | None) -> Output:
    """Return the model's outputs. A base model loaded without `id2label` gets the names in `stored`."""
    class_names = " ".join(cls.__name__ for module in model.modules() for cls in type(module).__mro__)
    config = getattr(model, "config", None)
    if config is None or not ("ForTokenClassification" in class_names or "ForSequenceClassification" in class_names):
        raise DataError(f"Rules need a model for token or sequence classification, not a {type(model).__name__}.")
    names = _get_label_names(config)
    stored_names = stored.get("names", names) if stored else names
    if names != stored_names and names == [f"LABEL_{index}" for index in range(len(stored_names))]:
        names = list(stored_names)
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
    if stored and _get_adapter_configs(model):
        if names != stored_names:
            raise DataError(
                f"The adapter was trained with the labels {format_truncated(stored_names)}, and the base model's "
                f"id2label has {format_truncated(names)}. Load the base model with "
                f"num_labels={len(stored_names)} or with the same id2label."
            )
        config.problem_type = config.problem_type or stored.get("problem_type")
    if "ForTokenClassification" in class_names:
        return Tags(names)
    if config.problem_type == "multi_label_classification":
        return Labels(names)
    if config.problem_type == "regression" or len(names) < 2:
        raise DataError("Rules need a model that classifies, and this one is for regression.")
    return Classes(names)
