"""Checks that training gives the same model after SIGKILL, and in two processes.

`moments` kills a tiny run of each kind of model before each of its file operations, and at random times.
`real` runs the command line on public data: uninterrupted, killed repeatedly, and through each distributed launcher.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count, islice
from pathlib import Path

from common import EXAMPLES_DIRECTORY, get_dataset_directory, print_table_row

import foreknow as fk
from foreknow.io.conll import read_conll

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from tiny_jobs import (
    STORED_DIRECTORY,
    ForkedProcess,
    build_training_cases,
    find_free_port,
    kill_at_file_operation,
    read_model_identity,
)

MAX_KILL_COUNT = 3
FREQUENT_CHECKPOINT_SCRIPT = """
from foreknow.training import loop
loop.MIN_CHECKPOINT_INTERVAL_SECONDS = 1
loop.MIN_CHECKPOINT_INTERVAL_RATIO = 3
import foreknow.__main__
"""


def check_kills_at_file_operations(directory, names, random_kill_count):
    print_table_row(
        "run", "kills at a file operation", "kills at a random time", "no model lost", "resumed to the same bytes"
    )
    previous_model = STORED_DIRECTORY / "format-1-link"
    rng = random.Random(0)
    for name, case in build_training_cases(directory).items():
        if names and name not in names:
            continue

        def train(operation_index=None):
            with kill_at_file_operation(operation_index, output_directory) as observed_operations:
                case.train(output_directory, overwrite=True)
            return len(observed_operations)

        def reset_output_directory():
            shutil.rmtree(output_directory.parent, ignore_errors=True)
            shutil.copytree(previous_model, output_directory)

        case.train(directory / "warm")
        output_directory = directory / name / "model"
        reset_output_directory()
        start = time.perf_counter()
        operation_count = ForkedProcess(train).get_result()
        seconds = time.perf_counter() - start
        expected_identity = read_model_identity(output_directory)
        expected_file_count = len(os.listdir(output_directory))
        preserved_count = 0
        identical_count = 0
        for operation_index in [*range(operation_count), *[None] * random_kill_count]:
            reset_output_directory()
            child = ForkedProcess(partial(train, operation_index))
            child.process.join(rng.uniform(0, seconds) if operation_index is None else None)
            child.process.kill()
            child.get_result()
            preserved_count += bool(fk.load(output_directory)) and (
                name == "solve"
                or read_model_identity(output_directory) in (read_model_identity(previous_model), expected_identity)
            )
            ForkedProcess(train).get_result()
            has_no_leftover_files = (
                os.listdir(output_directory.parent) == ["model"]
                and len(os.listdir(output_directory)) == expected_file_count
            )
            identical_count += has_no_leftover_files and read_model_identity(output_directory) == expected_identity
        print_table_row(name, operation_count, random_kill_count, preserved_count, identical_count)


def prepare_commands(directory):
    """Write the input files to `directory`. Return `(train_arguments, test_data, metric)` for each task."""
    rows = [example.values for example in islice(read_conll(get_dataset_directory("conll2003") / "eng.train.gz"), 1200)]
    reviews = (
        line.split(" ", 1) for line in (get_dataset_directory("sst2") / "stsa.binary.dev").read_text().splitlines()
    )
    texts = [{"text": text, "label": label} for label, text in reviews]
    for name, examples in {"tags": rows[:600:4], "more": rows[600:], "texts": texts[:200], "rest": texts[200:]}.items():
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, examples)))
    voices = EXAMPLES_DIRECTORY / "voices"
    umls = get_dataset_directory("umls")
    aifb = get_dataset_directory("aifb")
    knowledge_options = f"--facts {voices}/facts.csv --documents {voices}/documents --hops 1 --epochs 2"
    return {
        "classify": (f"texts.jsonl --rules {EXAMPLES_DIRECTORY}/but.rules --epochs 2", "rest.jsonl", "accuracy"),
        "tag": (f"tags.jsonl --rules {EXAMPLES_DIRECTORY}/entities.rules --epochs 2", "more.jsonl", "f1"),
        "answer": (f"{voices}/questions.tsv {knowledge_options}", f"{voices}/questions.tsv", "hits_at_1"),
        "infill": ("texts.jsonl --epochs 1", "texts.jsonl", "perplexity"),
        "link": (f"{umls}/train.txt.gz --dev {umls}/valid.txt --epochs 100", f"{umls}/test.txt", "mrr"),
        "nodes": (
            f"{aifb}/trainingSet.tsv --facts {aifb}/aifb_stripped.nt.gz --batch-size 32 --epochs 200",
            f"{aifb}/testSet.tsv",
            "accuracy",
        ),
    }


def check_real_runs(directory, names):
    print_table_row("task", "kills", "resumed to the same bytes", "metric", "one process", "two", "launcher")
    rng = random.Random(0)
    python = [sys.executable]
    for task_index, (task, (arguments, test, metric)) in enumerate(prepare_commands(directory).items()):
        if names and task not in names:
            continue

        def start_training(command_prefix, output_directory):
            command = [*command_prefix, "train", task, *arguments.split(), "--out", output_directory, "--json"]
            return subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

        launcher, options = [
            ("torch.distributed.run", "--nproc-per-node 2 --master-addr 127.0.0.1 --master-port"),
            ("accelerate.commands.launch", "--multi_gpu --num_processes 2 --main_process_port"),
        ][task_index % 2]
        distributed_prefix = [*python, "-m", launcher, *options.split(), str(find_free_port())]
        for command_prefix, output_directory in ((python, "uninterrupted"), (distributed_prefix, "distributed")):
            assert (
                json.loads(start_training([*command_prefix, "-m", "foreknow"], output_directory).communicate()[0])[
                    "model"
                ]
                == output_directory
            )
        for kill_count in count():
            process = start_training([*python, "-c", FREQUENT_CHECKPOINT_SCRIPT], "killed")
            start_time = time.time()
            checkpoint_directory = directory / "killed.checkpoint"
            while process.poll() is None and not (
                checkpoint_directory.exists() and checkpoint_directory.stat().st_mtime > start_time
            ):
                time.sleep(0.01)
            try:
                assert process.wait(rng.uniform(0, 3) if kill_count < MAX_KILL_COUNT else None) == 0
                break
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        scores = (
            fk.load(directory / output_directory).evaluate(directory / test)[metric]
            for output_directory in ("uninterrupted", "distributed")
        )
        is_identical = read_model_identity(directory / "killed") == read_model_identity(directory / "uninterrupted")
        print_table_row(
            task, kill_count, is_identical, metric, *(f"{score:.4f}" for score in scores), launcher.split(".")[0]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["moments", "real"])
    parser.add_argument("names", nargs="*", help="The runs to check; the default is all.")
    parser.add_argument("--timed", type=int, default=10, help="The number of kills at random times.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.part == "real":
            return check_real_runs(Path(directory), options.names)
        os.environ["XDG_CACHE_HOME"] = directory
        check_kills_at_file_operations(Path(directory), options.names, options.timed)


if __name__ == "__main__":
    main()
