"""How a text encoder is meant to be used: its prompt, input length, pooling and projection.

The conventions are read from the files that sentence-transformers writes, and from the model card.
"""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

from foreknow.nn.manifest import ProjectionManifest, TextEncoderManifest
from foreknow.nn.pretrained import find_model_file

_POOLING_FLAGS = {  # In the order in which sentence-transformers concatenates the modes.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_CODE_BLOCK = re.compile(r"^```.*?$(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMENT_OR_PRINT = re.compile(r"(#|\bprint\().*")
_PREFIXED_STRING = re.compile(r"""["']((?:[a-z]+_)?([a-z]+): )(?:[\w{]|["']\s*\+)""")


def _to_projection_manifest(config: Mapping[str, object]) -> ProjectionManifest:
    """Return the entries of a module's config that determine its architecture."""
    return cast(ProjectionManifest, {key: config[key] for key in ProjectionManifest.__annotations__ if key in config})


@dataclass(frozen=True)
class Conventions:
    """The defaults describe an encoder that declares nothing, and the encoder of a format 1 model.

    Attributes:
        prompt: Text that precedes the input in every window.
        word_prefix: Text that precedes each word that is tokenized in isolation.
        lowercase: Whether text is lowercased before the tokenizer's own normalization.
        max_length: The number of tokens in a window, including the prompt and special tokens.
        pooling_modes: Names of sentence-transformers' pooling modes, whose results are concatenated.
        pool_special_tokens: Whether pooling includes special tokens such as `[CLS]`.
        pool_prompt: Whether pooling includes the prompt and the special tokens before it.
        projection: The config of each module that follows pooling, with its class name under `"type"`.
        unsupported_modules: Declared modules that are not implemented. They prevent pooling, but not tagging.
    """

    prompt: str = ""
    word_prefix: str = ""
    lowercase: bool = False
    max_length: int | None = None
    pooling_modes: list[str] = field(default_factory=lambda: ["mean"])
    pool_special_tokens: bool = False
    pool_prompt: bool = False
    projection: list[dict[str, Any]] = field(default_factory=list)
    unsupported_modules: list[str] = field(default_factory=list)

    def to_manifest(self) -> TextEncoderManifest:
        return {
            "prompt": self.prompt,
            "word_prefix": self.word_prefix,
            "lowercase": self.lowercase,
            "max_length": self.max_length,
            "pooling_modes": self.pooling_modes,
            "pool_special_tokens": self.pool_special_tokens,
            "pool_prompt": self.pool_prompt,
            "projection": list(map(_to_projection_manifest, self.projection)),
            "unsupported_modules": self.unsupported_modules,
        }

    @classmethod
    def from_manifest(cls, manifest: TextEncoderManifest) -> Self:
        return cls(
            prompt=manifest["prompt"],
            word_prefix=manifest["word_prefix"],
            lowercase=manifest["lowercase"],
            max_length=manifest["max_length"],
            pooling_modes=manifest["pooling_modes"],
            pool_special_tokens=manifest["pool_special_tokens"],
            pool_prompt=manifest["pool_prompt"],
            projection=[dict(config) for config in manifest["projection"]],
            unsupported_modules=manifest["unsupported_modules"],
        )


def _read_json(name: str, *parts: str) -> Any:
    path = find_model_file(name, posixpath.join(*parts))
    return {} if path is None else json.loads(path.read_bytes())


def select_prompt(prompts: Mapping[str, str]) -> str:
    """Return the prompt for using embeddings as features, from prompts by task name.

    A model with both a query prompt and a document prompt never saw bare text, and takes the query prompt for
    symmetric tasks. If only queries have a prompt, it is a retrieval instruction, and other text takes none.
    """
    by_task = {task.lower(): prompt for task, prompt in prompts.items() if prompt}
    has_document_prompt = bool(by_task.keys() & {"document", "passage", "corpus"})
    return by_task.get("classification") or (by_task.get("query", "") if has_document_prompt else "")


def extract_card_prompts(card: str) -> dict[str, str]:
    """Return the `task: ` prefixes of the string literals in a model card's code examples, by task name.

    Prose is not read, because it also mentions the prefixes of other models. No code is executed.
    """
    code = _COMMENT_OR_PRINT.sub("", "\n".join(_CODE_BLOCK.findall(card)))
    return {task: prefix for prefix, task in _PREFIXED_STRING.findall(code)}


def _read_prompt(name: str) -> str:
    config = _read_json(name, "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    if config.get("default_prompt_name") in prompts:
        return prompts[config["default_prompt_name"]] or ""
    if not any(prompts.values()) and (card := find_model_file(name, "README.md")):
        prompts = extract_card_prompts(card.read_text(encoding="utf-8", errors="replace"))
    return select_prompt(prompts)


def _get_pooling_modes(config: Mapping[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)] or "mean"
    return [modes] if isinstance(modes, str) else modes


def read_declared_conventions(name: str) -> tuple[Conventions, str]:
    """Read the conventions that the model `name` declares.

    Returns:
        The conventions, and the subdirectory that holds the transformer and its tokenizer.
    """
    modules = _read_json(name, "modules.json")
    if not modules:
        return Conventions(prompt=_read_prompt(name)), ""
    subdirectory = modules[0]["path"]
    transformer = _read_json(name, subdirectory, "sentence_bert_config.json")
    pooling: dict[str, Any] | None = None
    projection = []
    unsupported_modules = []
    for module in modules[1:]:
        class_name = module["type"].rpartition(".")[2]
        config = _read_json(name, module["path"], "config.json")
        keys = {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}
        if not config and class_name in ("Pooling", "Dense", "LayerNorm"):
            raise FileNotFoundError(f"It lacks {module['path']}/config.json, which its modules.json refers to.")
        if class_name == "Pooling" and pooling is None:
            pooling = config
            unsupported_modules += sorted(set(_get_pooling_modes(config)) - set(_POOLING_FLAGS.values()))
        elif class_name in ("Dense", "LayerNorm", "Normalize") and pooling is not None and not keys:
            projection.append(config | {"type": class_name, "path": module["path"]})
        elif class_name != "Dropout":
            unsupported_modules.append(module["type"])
    conventions = Conventions(
        prompt=_read_prompt(name),
        lowercase=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length"),
        pooling_modes=_get_pooling_modes(pooling or {}),
        pool_special_tokens=True,
        pool_prompt=(pooling or {}).get("include_prompt", True),
        projection=projection,
        unsupported_modules=unsupported_modules,
    )
    return conventions, subdirectory
