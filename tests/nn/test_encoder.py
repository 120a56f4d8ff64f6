"""Encoder conventions against sentence-transformers, and long documents against unchunked computation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from byte_level_encoder import save_byte_level_encoder
from samples import generate_reviews

import foreknow as fk
from foreknow.data.examples import Example
from foreknow.nn import encoder as encoder_module
from foreknow.nn.conventions import extract_card_prompts, select_prompt
from foreknow.nn.encoder import TextEncoder
from foreknow.nn.manifest import TextEncoderManifest
from foreknow.nn.storage import restore_network
from foreknow.nn.text import TextNetwork
from foreknow.serialization.directory import read_manifest
from foreknow.serialization.migrations.networks import migrate_network
from foreknow.serialization.state import ModelState
from foreknow.serialization.store import read_state, write_state

TEXTS = ["the film was good", "bad", "Ann left Oslo ."]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
CARD = """Prefix every input.
```python
# Other models take "classification: text".
texts = ['query: what is good', "passage: the film"]
```
"""


@pytest.fixture(scope="module")
def byte_level_encoder(tmp_path_factory):
    return save_byte_level_encoder(tmp_path_factory.mktemp("roberta"))


def copy_with_modules(source, directory, pooling, module_types=(), **transformer_config):
    """Write the layout of sentence-transformers 2, which most published models have."""
    shutil.copytree(source, directory)
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in module_types}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (directory / "sentence_bert_config.json").write_text(json.dumps(transformer_config))
    return str(directory)


def embed_texts(module, texts):
    return module.eval().embed(module.tokenize_texts(texts))


def create_features(network, word_counts):
    rng = np.random.default_rng(0)
    documents = [rng.choice(["good", "bad", "film", "xy"], count).tolist() for count in word_counts]
    return network.extract_features(
        [Example({"text": d if network.is_token_level else " ".join(d)}, "") for d in documents]
    )


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("prompt", ["", "in a ", "in:"])
@pytest.mark.parametrize("base", ["encoder", "byte_level_encoder"])
def test_embeddings_equal_those_of_sentence_transformers(request, tmp_path, base, prompt, include_prompt):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    if base == "byte_level_encoder" and prompt.endswith(" ") and not include_prompt:
        pytest.skip("The oracle counts the prompt's trailing space as a token, and so omits the text's first token.")
    layers = [
        modules.Transformer(request.getfixturevalue(base), do_lower_case=True),
        modules.Pooling(32, MODES, include_prompt=include_prompt),
        modules.Dense(32 * len(MODES), 12, use_residual=True),
        modules.LayerNorm(12),
        modules.Dense(12, 8, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    oracle = library.SentenceTransformer(modules=layers, prompts={"a": prompt}, default_prompt_name="a", device="cpu")
    oracle.save(str(tmp_path / "declared"), create_model_card=False)
    expected = oracle.encode(TEXTS, convert_to_tensor=True)
    module = TextEncoder(str(tmp_path / "declared"))
    torch.testing.assert_close(embed_texts(module, TEXTS), expected)
    state = ModelState(manifest=module.to_manifest(), report={})
    module.store_weights(state)
    write_state(tmp_path / "stored", "classify", state)
    state = read_state(*read_manifest(tmp_path / "stored"), TextEncoderManifest)
    torch.testing.assert_close(embed_texts(TextEncoder.from_state(state, state.manifest), TEXTS), expected)


def test_model_card_prompt_and_cls_pooling_are_used_and_stored(encoder, tmp_path):
    name = copy_with_modules(encoder, tmp_path / "source", {"pooling_mode_cls_token": True}, ["Normalize"])
    Path(name, "README.md").write_text(CARD)
    module = TextEncoder(name).eval()
    states = module.model(**module.tokenizer("query: good film", return_tensors="pt"))[0]
    torch.testing.assert_close(embed_texts(module, ["good film"]), torch.nn.functional.normalize(states[:, 0]))
    assert module.tokenize_with_offsets(["good film"])[1][0].tolist() == [[0, 4], [5, 9]]
    model = fk.train("classify", generate_reviews(8), encoder=name, epochs=1, out=tmp_path / "model")
    shutil.rmtree(name)
    loaded = fk.load(tmp_path / "model")
    assert loaded.network.encoder.conventions.prompt == "query: "
    assert loaded.predict(TEXTS) == model.predict(TEXTS)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (CARD, "query: "),
        (CARD.replace("\n", "\r\n"), "query: "),
        ("```\nencode(['search_query: a', 'search_document: b', 'classification: c'])\n```", "classification: "),
        ("```py\nq = 'search_query: ' + q\nd = f'search_document: {d}'\n```", "search_query: "),
        ("```py\nencode('query: only retrieval queries have a prefix')\n```", ""),
        ("```py\nprint(f'query: {q}', f'passage: {p}')\n```", ""),
        ("```py\nx = 1\n```\nThere is no need for 'query: a' or 'passage: b'.\n```py\ny = 1\n```", ""),
    ],
)
def test_prompt_selection_from_model_cards(card, expected):
    assert select_prompt(extract_card_prompts(card)) == expected


def test_declared_prompts_override_the_model_card(encoder, tmp_path):
    name = copy_with_modules(encoder, tmp_path / "source", {"pooling_mode": "mean"})
    Path(name, "README.md").write_text(CARD)
    for config, expected in [
        ({"prompts": {"query": "q ", "document": "d "}}, "q "),
        ({"prompts": {"query": "q ", "document": ""}}, ""),
        ({"prompts": {"query": "", "document": ""}}, "query: "),
        ({"prompts": {"none": ""}, "default_prompt_name": "none"}, ""),
    ]:
        Path(name, "config_sentence_transformers.json").write_text(json.dumps(config))
        assert TextEncoder(name).conventions.prompt == expected


@pytest.mark.parametrize("mode", ["cls", "max"])
def test_windows_follow_max_seq_length_and_all_contribute(encoder, tmp_path, mode):
    module = TextEncoder(
        copy_with_modules(encoder, tmp_path / "source", {"pooling_mode": mode}, max_seq_length=6)
    ).eval()
    ids = np.arange(5, 12)
    first, second = module.model(torch.tensor([[2, *ids[:4], 3], [2, *ids[3:], 3]]))[0]
    maximum = torch.cat([first[[0, 1, 2, 3, 5]], second]).amax(0)
    torch.testing.assert_close(module.embed([ids])[0], maximum if mode == "max" else (3 * first[0] + 4 * second[0]) / 7)


def test_unsupported_modules_and_missing_weights_are_refused(encoder, tmp_path):
    name = copy_with_modules(encoder, tmp_path / "lstm", {"pooling_mode": "mean"}, ["LSTM"])
    with pytest.raises(fk.ForeknowError, match="LSTM, which is not supported"):
        fk.train("classify", generate_reviews(8), encoder=name)
    name = copy_with_modules(encoder, tmp_path / "dense", {"pooling_mode": "mean"}, ["Dense"])
    with pytest.raises(fk.ForeknowError, match="lacks 2_Dense/config.json"):
        TextEncoder(name)
    Path(name, "2_Dense").mkdir()
    Path(name, "2_Dense/config.json").write_text('{"in_features": 32, "out_features": 4}')
    with pytest.raises(fk.ForeknowError, match="lacks 2_Dense/model.safetensors"):
        TextEncoder(name)


def test_byte_level_words_keep_spaces_and_position_offsets_fit(byte_level_encoder, tmp_path):
    name = copy_with_modules(byte_level_encoder, tmp_path / "source", {"pooling_mode": "mean"}, max_seq_length=99)
    module = TextEncoder(name)
    assert module.tokenizer.decode(np.concatenate(module.tokenize_words(["Ann", "left", "Oslo"]))) == " Ann left Oslo"
    assert module.tokenizer.decode(module.tokenize_texts(["Ann left"])[0]) == "Ann left"
    assert module.window == 34 - 2 - 2
    assert module([np.full(100, 7)]).shape == (100, 32)


def test_format_1_encoders_keep_prefix_space_and_content_mean(byte_level_encoder, tmp_path):
    network = TextNetwork(byte_level_encoder, "text", False, 2).eval()
    network.encoder.model.save_pretrained(tmp_path / "encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_level_encoder, add_prefix_space=True)
    tokenizer.save_pretrained(tmp_path / "encoder")
    states = network.encoder.model(**tokenizer("Ann left", return_tensors="pt"))[0]
    state = ModelState(
        manifest={},
        report={},
        tensors={"head": network.head.state_dict()},
        directories={"encoder": tmp_path / "encoder"},
    )
    manifest = migrate_network(state, {"kind": "text", "column": "text", "by_word": False})
    loaded = restore_network(state, manifest, ["a", "b"])
    logits = loaded(loaded.extract_features([Example({"text": "Ann left"}, "")]))
    torch.testing.assert_close(logits, network.head(states[:, 1:-1].mean(1)))


@pytest.mark.parametrize("is_token_level", [False, True])
def test_recomputed_and_sharded_gradients_are_exact(encoder, monkeypatch, is_token_level):
    monkeypatch.setattr(encoder_module, "TOKENS_PER_PASS", 48)
    monkeypatch.setattr("foreknow.nn.text.use_mixed_precision", lambda *_: torch.autocast("cpu", enabled=False))
    network = TextNetwork(encoder, "text", is_token_level, 3).train()
    features = create_features(network, [60, 2, 35])

    def compute_gradients(max_retained_tokens, shards):
        monkeypatch.setattr(encoder_module, "MAX_RETAINED_TOKENS", max_retained_tokens)
        network.zero_grad()
        for shard in shards:
            torch.manual_seed(1)
            network.compute_shard_logits(features, np.array(shard)).square().sum().backward()
        return {name: p.grad.clone() for name, p in network.named_parameters() if p.grad is not None}

    expected = compute_gradients(10**9, [[0, 1, 2]])
    assert expected["encoder.model.embeddings.LayerNorm.weight"].any()
    torch.testing.assert_close(compute_gradients(0, [[0, 1, 2]]), expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(compute_gradients(0, [[1], [0, 2]]), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_token_level", [False, True])
def test_long_documents_retain_no_token_states(encoder, is_token_level):
    network = TextNetwork(encoder, "text", is_token_level, 3).train()
    features = create_features(network, [5000])
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.numel()) or t, lambda t: t):
        logits = network(features)
    assert logits.shape == ((1, 5000, 3) if is_token_level else (1, 3))
    assert 0 < sum(saved_sizes) < len(features[0]) * network.encoder.width / 4
