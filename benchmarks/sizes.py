"""Time and peak memory of every task, through Python and the command line, up to ten times a typical input size.

Usage: sizes.py [growth | streaming] [TASK...]. Each result is cached in results/; delete it to measure again.

- `growth` runs each step on a small input, a typical input and ten times that. Each command starts a new process. The
  Python calls run in a process that has already run the step once, so their times exclude imports.
- `streaming` predicts 10,000 rows and up to 1,000,000 rows with the model of the small input. The encoder is tiny and
  randomly initialized, because the default encoder would take an hour.

Every process uses one thread. The epoch count is fixed, because its default decreases with the data size.
"""

import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import size_inputs as inputs
from common import load_or_compute, print_table_row


@dataclass
class BenchmarkTask:
    """The command, input generators and input sizes of one task."""

    command: str
    """The first command. The Python measurement calls the function of the same name with the same arguments."""
    unit: str
    """What the sizes count."""
    small_size: int
    typical_size: int
    write_inputs: Callable
    write_queries: Callable | None = None
    query_file: str = "rows.csv"
    units_per_query: int = 1
    """The input size divided by the number of rows to predict."""
    streaming_row_count: int = 1_000_000
    uses_encoder: bool = False

    @property
    def sizes(self):
        return {"small": self.small_size, "usual": self.typical_size, "large": 10 * self.typical_size}

    @property
    def steps(self):
        """The arguments of each command, in order. A task with `write_queries` saves a model and then predicts."""
        first_command = [*self.command.split(), *["--out", "model"] * bool(self.write_queries), "--json"]
        return {first_command[0]: first_command} | (
            {"predict": ["predict", "model", self.query_file, "--json"]} if self.write_queries else {}
        )

    def call_python_api(self, fk, step):
        """Run `step` through the Python API."""
        if step == "predict":
            return sum(1 for _ in fk.load("model").stream(self.query_file))
        arguments, *flags = (part.split() for part in " ".join(self.steps[step][1:-1]).split(" --"))
        options = {name.replace("-", "_"): int(value) if value.isdecimal() else value for name, value in flags}
        return getattr(fk, step)(*arguments, **options)

    def write_files(self, directory, size, row_count=None):
        Path(directory).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(directory):
            self.write_inputs(size, random.Random(0))
            if self.write_queries:
                self.write_queries(row_count or size // self.units_per_query, random.Random(1))


TASKS = {
    "text": BenchmarkTask(
        "train classify train.csv --rules my.rules --epochs 1",
        "texts",
        50,
        500,
        inputs.write_text_inputs,
        inputs.write_text_queries,
        uses_encoder=True,
    ),
    "table": BenchmarkTask(
        "train classify train.csv --rules my.rules --epochs 2",
        "rows",
        200,
        10_000,
        inputs.write_tabular_inputs,
        inputs.write_tabular_queries,
    ),
    "tag": BenchmarkTask(
        "train tag train.jsonl --rules my.rules --epochs 1",
        "sentences",
        50,
        500,
        inputs.write_tag_inputs,
        inputs.write_tag_queries,
        "rows.txt",
        uses_encoder=True,
    ),
    "answer": BenchmarkTask(
        "train answer train.csv --facts facts.csv --documents documents.csv --epochs 1",
        "facts",
        1000,
        20_000,
        inputs.write_answer_inputs,
        inputs.write_answer_queries,
        units_per_query=100,
        uses_encoder=True,
    ),
    "link": BenchmarkTask(
        "train link train.csv --rules my.rules --epochs 1",
        "facts",
        1000,
        20_000,
        inputs.write_link_inputs,
        inputs.write_link_queries,
        units_per_query=20,
    ),
    "nodes": BenchmarkTask(
        "train nodes train.csv --facts facts.csv --rules my.rules --epochs 50",
        "nodes",
        200,
        3000,
        inputs.write_nodes_inputs,
        inputs.write_nodes_queries,
    ),
    "forecast": BenchmarkTask(
        "train forecast train.csv --equations my.toml",
        "rows",
        200,
        1000,
        inputs.write_forecast_inputs,
        inputs.write_forecast_queries,
        streaming_row_count=100_000,
    ),
    "runs": BenchmarkTask(
        "train forecast train.csv --equations my.toml",
        "rows",
        200,
        1000,
        inputs.write_runs_inputs,
        inputs.write_runs_queries,
    ),
    "infill": BenchmarkTask(
        "train infill train.txt --epochs 1",
        "sentences",
        50,
        300,
        inputs.write_infill_inputs,
        inputs.write_infill_queries,
        "rows.txt",
        units_per_query=2,
        streaming_row_count=200_000,
    ),
    "repose": BenchmarkTask(
        "train repose train.csv --epochs 1",
        "pairs",
        40,
        500,
        inputs.write_repose_inputs,
        inputs.write_repose_queries,
        streaming_row_count=50_000,
    ),
    "solve": BenchmarkTask(
        "solve my.toml --data train.csv", "rows", 50, 2000, inputs.write_solve_inputs, inputs.write_solve_queries
    ),
    "discover": BenchmarkTask(
        "discover train.csv --time t --space x", "values", 2500, 50_000, inputs.write_discover_inputs
    ),
    "markov": BenchmarkTask(
        "infer my.rules --facts facts.db --query smokes --approximate propagation",
        "people",
        100,
        10_000,
        inputs.write_markov_inputs,
    ),
    "horn": BenchmarkTask("infer my.pl --query path", "edges", 50, 1000, inputs.write_horn_inputs),
}
TINY_ENCODER_SCRIPT = """
import transformers
from foreknow.nn.encoder import DEFAULT_ENCODER
transformers.AutoTokenizer.from_pretrained(DEFAULT_ENCODER).save_pretrained("tiny")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
transformers.set_seed(0)
transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("tiny")
"""
TINY_T5_DIRECTORY = next(Path(__file__).resolve().parents[1].glob("tests/stored/format-1-infill/weights-*/writer"))
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"
)


def run_python_process(arguments, directory):
    """Run Python with `arguments`, writing its output to out.txt. Return its `(CPU seconds, peak MB)`.

    A child inherits the peak memory of its parent, so the calling process must not import torch.
    """
    with Path(directory, "out.txt").open("w") as output_file, Path(directory, "errors.txt").open("w+") as errors:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            stdout=output_file,
            stderr=errors,
            env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{' '.join(arguments)} failed:\n{Path(errors.name).read_text()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_python_calls(name, step):
    """Print the time and peak memory for each size, in a child process. Sizes increase, so each sets a new peak."""
    import foreknow as fk

    task = TASKS[name]
    results = {}
    warnings.simplefilter("ignore", fk.ForeknowWarning)
    for size in ("small", *task.sizes):
        with contextlib.chdir(size):
            start = time.process_time()
            task.call_python_api(fk, step)
            results[size] = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(results))


def measure_growth(name, directory):
    task = TASKS[name]
    results = {}
    for size, count in task.sizes.items():
        task.write_files(directory / size, count)
    for step, command in task.steps.items():
        run_python_process([os.path.abspath(__file__), "in_python", name, step], directory)
        results[step] = {
            "python": json.loads((directory / "out.txt").read_text()),
            "command": {
                size: run_python_process(["-m", "foreknow", *command], directory / size) for size in ("small", "large")
            },
        }
    return {"steps": results}


def print_growth(name, result):
    task = TASKS[name]
    for step, measurements in result["steps"].items():
        counts = [count // (task.units_per_query if step == "predict" else 1) for count in task.sizes.values()]
        python = measurements["python"]
        command = measurements["command"]
        print_table_row(
            f"{name}, {step}",
            f"{'; '.join(f'{count:,}' for count in counts)} {'rows' if step == 'predict' else task.unit}",
            "; ".join(f"{seconds:.2f}" for seconds, _ in python.values()),
            f"{python['large'][0] / python['usual'][0]:.1f}x",
            f"{python['large'][1]:,.0f}",
            "; ".join(f"{seconds:.1f}" for seconds, _ in command.values()),
            "; ".join(f"{peak:,.0f}" for _, peak in command.values()),
        )


def measure_streaming(name, directory):
    task = TASKS[name]
    results = {}
    first_command, predict_command = task.steps.values()
    task.write_files(directory, task.small_size)
    if task.uses_encoder:
        run_python_process(["-c", TINY_ENCODER_SCRIPT], directory)
    encoder_arguments = (
        ["--encoder", str(TINY_T5_DIRECTORY)] if name == "infill" else ["--encoder", "tiny"] * task.uses_encoder
    )
    run_python_process(["-m", "foreknow", *first_command, *encoder_arguments], directory)
    run_python_process(
        ["-m", "foreknow", *predict_command], directory
    )  # Caches the kernels, whose compilation affects peak memory.
    for count in (10_000, task.streaming_row_count):
        task.write_files(directory, task.small_size, count)
        results[f"{count:,}"] = run_python_process(["-m", "foreknow", *predict_command], directory)
        with (directory / "out.txt").open() as output_file:
            assert sum(1 for _ in output_file) == count
    return {"rows": results}


def print_streaming(name, result):
    print_table_row(
        name, *(f"{rows} rows: {seconds:.1f} s, {peak:,.0f} MB" for rows, (seconds, peak) in result["rows"].items())
    )


STUDIES = {"growth": (measure_growth, print_growth), "streaming": (measure_streaming, print_streaming)}


def main(arguments):
    names = [name for name in arguments if name not in STUDIES]
    for study in [name for name in arguments if name in STUDIES] or STUDIES:
        measure, print_result = STUDIES[study]
        for name in names or TASKS:
            if study == "growth" or TASKS[name].write_queries:
                with tempfile.TemporaryDirectory() as directory:
                    print_result(name, load_or_compute(f"sizes-{study}-{name}", lambda: measure(name, Path(directory))))


if __name__ == "__main__":
    if sys.argv[1:2] == ["in_python"]:
        measure_python_calls(*sys.argv[2:])
    else:
        main(sys.argv[1:])
