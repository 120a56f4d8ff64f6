import contextlib
import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from foreknow.cli import main
from foreknow.inference.query import use_torch_backend


@pytest.fixture(params=["kernels", "torch", "cuda"])
def device(request):
    """Parametrize over the back ends: the Numba kernels, the torch fallback on the CPU, and CUDA if available."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    with use_torch_backend() if request.param == "torch" else contextlib.nullcontext():
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(scope="session")
def data():
    """The directory of the public data sets."""
    directory = os.environ.get("FOREKNOW_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("FOREKNOW_DATA is not set to the directory of the public data sets")
    return Path(directory)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The directory of a tiny, randomly initialized BERT whose input window holds 12 subword tokens."""
    from samples import WORDS
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("encoder")
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS,
        *letters,
        *(f"##{letter}" for letter in letters),
    ]
    tokenizer = BertTokenizer({token: token_id for token_id, token in enumerate(dict.fromkeys(vocabulary))})
    tokenizer.save_pretrained(directory)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=16, initializer_range=0.2, **sizes)
    model = BertModel(config)
    model.embeddings.position_embeddings.weight.data *= 0.1
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in a temporary directory. Return its JSON lines or text, or its standard error if `code` is set."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, *arguments, code=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*shlex.split(line), *arguments])
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == code, stderr
        if code:
            return stderr
        return [json.loads(row) for row in stdout.splitlines()] if "--json" in line else stdout

    return run_command


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that the workers finish at about the same time."""
    slow_prefixes = ("tests/test_real_data.py", "tests/deployment/", "tests/tasks/", "tests/cli/")
    items.sort(key=lambda item: (slow_prefixes[0] not in item.nodeid, not item.nodeid.startswith(slow_prefixes)))
