"""A training case of a few steps for each kind of model, and helpers that run code in forked processes."""

import gc
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import traceback
import warnings
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from figures import SENTENCES, write_pairs
from films import ARTICLES, FACTS, FILMS, build_questions
from graph_samples import build_community_graph, build_family_facts
from paths import STORED_DIRECTORY
from PIL import Image
from samples import ANIMAL_RULES, drop_columns, generate_animals, generate_reviews, generate_sentences

import foreknow as fk
from foreknow.training import trainer as loop

ENCODER_DIRECTORY = str(next(STORED_DIRECTORY.glob("format-1-answer/weights-*/encoder")))
_FILE_AUDIT_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


class TrainingCase(NamedTuple):
    """The arguments of `fk.train`, and `queries` for the trained model's `predict`."""

    task: str
    data: Any
    options: dict
    queries: Any

    def train(self, out=None, **overrides):
        with warnings.catch_warnings(action="ignore", category=fk.ForeknowWarning):
            return fk.train(self.task, self.data, out=out, **self.options | overrides)


def _build_image_case(directory):
    backbone = shutil.copytree(next(STORED_DIRECTORY.glob("format-1-image/weights-*/backbone")), directory / "backbone")
    (backbone / "preprocessor_config.json").write_text('{"size": 8}')
    rng = np.random.default_rng(0)
    rows = []
    for index in range(18):
        pixels = rng.integers(100, size=(8, 8, 3)) + 150 * np.eye(3)[index % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(path := str(directory / f"{index}.png"))
        rows.append({"image": path, "label": ("red", "green", "blue")[index % 3]})
    graph = [("red", "is a", "warm"), ("warm", "is a", "colour"), ("green", "is a", "colour")]
    options = {"encoder": backbone, "facts": graph, "epochs": 2, "batch_size": 6}
    return TrainingCase("classify", rows, options, drop_columns(rows, "label"))


def build_training_cases(directory):
    """Return the training cases by name. Their input files are written to `directory`."""
    edges, nodes = build_community_graph(60)
    graph_options = {"facts": edges, "features": drop_columns(nodes, "label")}
    same_label_rule = "?: forall x, y: linked(x, y) -> label(x) = label(y)"
    node_names = [row["node"] for row in nodes[30:]]
    facts = build_family_facts(3)
    question_rows = build_questions(FILMS[:8], 1)
    knowledge_options = {
        "facts": FACTS[:8] + FACTS[140:156],
        "documents": ARTICLES[:8],
        "encoder": ENCODER_DIRECTORY,
        "hops": 1,
    }
    question_texts = [row["question"] for row in question_rows]
    times = 0.2 * np.arange(40)
    rules = 'forall i: word[i] = "." -> tag[i] = "O"\n?: forall i: word[i] matches "^[a-z]" -> tag[i] = "O"'
    decay_problem = {"equations": ["u_t = -u"], "conditions": ["u(t=0) = 1"], "domain": {"t": [0, 1]}}
    self_training_options = {
        "unlabelled": drop_columns(generate_animals(6, 1), "label"),
        "rounds": 1,
        "epochs": 1,
        "batch_size": 20,
    }
    long_reviews = [
        row | {"text": " ".join([row["text"]] * (1 + index % 5))} for index, row in enumerate(generate_reviews(20))
    ]
    return {
        "table": TrainingCase(
            "classify",
            generate_animals(40),
            {"rules": f"{ANIMAL_RULES}?: x0 > 1 -> dog", **self_training_options},
            generate_animals(20, 2),
        ),
        "text": TrainingCase(
            "classify", long_reviews, {"encoder": ENCODER_DIRECTORY, "epochs": 1, "batch_size": 5}, long_reviews
        ),
        "image": _build_image_case(Path(directory)),
        "tag": TrainingCase(
            "tag",
            generate_sentences(30),
            {"rules": rules, "encoder": ENCODER_DIRECTORY, "epochs": 1},
            generate_sentences(20, 1),
        ),
        "answer": TrainingCase("answer", question_rows, {**knowledge_options, "epochs": 0.04}, question_texts),
        "graftnet": TrainingCase(
            "answer", question_rows, {**knowledge_options, "epochs": 0.04, "method": "graftnet"}, question_texts
        ),
        "link": TrainingCase(
            "link",
            facts,
            {"rules": "?: forall x, y: spouse(x, y) -> spouse(y, x)", "width": 8, "epochs": 2, "batch_size": 21},
            [(subject, relation, "?") for subject, relation, _ in facts],
        ),
        "nodes": TrainingCase(
            "nodes", nodes[:30], {**graph_options, "rules": same_label_rule, "epochs": 3, "rounds": 1}, node_names
        ),
        "sampled nodes": TrainingCase(
            "nodes",
            nodes[:30],
            {**graph_options, "rules": f"0.5{same_label_rule[1:]}", "approximate": "sampling", "rounds": 1}
            | {"epochs": 1, "batch_size": 15},
            node_names,
        ),
        "infill": TrainingCase(
            "infill",
            SENTENCES[::9],
            {
                "encoder": str(next(STORED_DIRECTORY.glob("format-1-infill/weights-*/writer"))),
                "epochs": 1,
                "batch_size": 6,
                "method": "learned",
            },
            [sentence.replace(sentence.split()[2], "____") for sentence in SENTENCES[:11]],
        ),
        "repose": TrainingCase(
            "repose",
            write_pairs(Path(directory), 8),
            {"epochs": 1, "batch_size": 4, "method": "learned"},
            [
                {"image": str(Path(directory, f"0-{index}a.png")), "keypoints": [5, 4, 2, 11, 12, 2]}
                for index in range(8)
            ],
        ),
        "forecast": TrainingCase(
            "forecast",
            {"t": times, "x": np.exp(-0.3 * times) + np.random.default_rng(0).normal(0, 0.01, len(times))},
            {"equations": {"equations": ["x_t = -k*x"], "constants": {"k": "?"}}},
            {"t": 8 + times},
        ),
        "solve": TrainingCase(
            "solve", None, {"equations": decay_problem, "seconds": 0.5, "width": 6, "depth": 1}, {"t": times / 8}
        ),
    }


class ForkedProcess:
    """Runs `function` in a forked process, which avoids the import time of a new interpreter."""

    def __init__(self, function, **environment):
        def run():
            gc.freeze()  # A garbage collection would trigger copy-on-write for the entire heap.
            os.environ.update(environment)
            try:
                sender.send((function(), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        self.receiver, sender = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        sender.close()

    def get_result(self, timeout=120):
        """Return the function's result, or None if the process was killed. `timeout` is in seconds."""
        try:
            assert self.receiver.poll(timeout), f"The forked process did not finish within {timeout} s."
            value, error_traceback = self.receiver.recv()
        except EOFError:
            return None
        finally:
            self.process.kill()
            self.process.join()
        assert not error_traceback, error_traceback
        return value


@contextmanager
def kill_at_file_operation(operation_index, directory):
    """Send SIGKILL to this process before file operation number `operation_index` in `directory`, unless it is None.

    This also makes training write a checkpoint at every step. Neither change is reverted, so call it only in a
    `ForkedProcess`. Yields the list of `(audit_event, path)` operations, which grows as they occur.
    """
    operations = []
    operation_indices = count()

    def record_operation(event, arguments):
        if event in _FILE_AUDIT_EVENTS and (
            str(arguments[0]).startswith(str(directory)) or event in ("os.remove", "os.rmdir")
        ):
            operations.append((event, str(arguments[0])))
            if next(operation_indices) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)

    loop.MIN_CHECKPOINT_INTERVAL_SECONDS = loop.MIN_CHECKPOINT_INTERVAL_RATIO = 0
    sys.addaudithook(record_operation)
    yield operations


def read_model_identity(directory):
    """Return the manifest of a model, without the entries that depend on the name of its weights directory."""
    manifest = json.loads((directory / "model.json").read_text())
    return {key: value for key, value in manifest.items() if key not in ("weights", "checksum")}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_distributed(function, world_size=2):
    """Run `function` in `world_size` processes with the environment of torchrun. Return the results by rank."""
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "WORLD_SIZE": str(world_size)}
    children = [
        ForkedProcess(function, RANK=str(rank), LOCAL_RANK=str(rank), **environment) for rank in range(world_size)
    ]
    try:
        return [child.get_result() for child in children]
    finally:
        for child in children:
            child.process.kill()
