"""Time and memory of operations with no peer library: compilation, its failure, startup, and training overhead."""

import itertools
import random
import subprocess
import sys
import time

import torch
from common import EXAMPLES_DIRECTORY, get_dataset_directory, measure_median_times, print_table_row
from full_size import read_sst2

from foreknow.io.conll import read_conll
from foreknow.tasks.registry import get_config_class, get_task
from foreknow.tasks.supervised.network import ConstrainedNetwork
from foreknow.tasks.supervised.objective import BatchObjective, TrainingItem

BATCH_SIZE = 16
BATCH_COUNT = 10
REPEAT_COUNT = 7
WARMUP_COUNT = 2
COMPILATION_SCRIPT = """
import random, resource, time, torch, foreknow as fk
rng = random.Random(0)
labels = fk.Labels(f"x{n}" for n in range(%d))
text = %s
fk.Rules  # Triggers the lazy import before timing starts.
start = time.perf_counter()
try:
    rules = fk.Rules(text, labels)
except fk.ForeknowError:
    rules = None
seconds = time.perf_counter() - start
if rules:
    q = rules(torch.randn(128, len(labels), requires_grad=True))
    q.log_partition.sum().backward(), q.mode, q.marginals
print("compiled" if rules else "refused", f"in {seconds:.2f} s,", resource.getrusage(0).ru_maxrss // 1024, "MB")
"""
HIERARCHY_RULES = r'"\n".join(f"x{n} -> x{rng.randrange(n)}" for n in range(1, len(labels)))'
INTRACTABLE_RULES = (
    r'"\n".join("x{} or not x{} or x{}".format(*rng.sample(range(len(labels)), 3)) for _ in range(3 * len(labels)))'
)


def benchmark_cold_processes():
    """Measure rule compilation and `foreknow --help`, each in a new process."""
    for name, label_count, rules_expression in [
        ("hierarchy", 5000, HIERARCHY_RULES),
        ("hierarchy", 50_000, HIERARCHY_RULES),
        ("random 3-SAT", 100, INTRACTABLE_RULES),
        ("random 3-SAT", 2000, INTRACTABLE_RULES),
    ]:
        # The intermediate shell prevents the child from inheriting this process's peak memory.
        process = subprocess.run(
            ["sh", "-c", '"$0" -c "$1"; :', sys.executable, COMPILATION_SCRIPT % (label_count, rules_expression)],
            capture_output=True,
            text=True,
            check=True,
        )
        print_table_row(f"{name} of {label_count:,} labels, batch 128", process.stdout.strip() or process.stderr)
    command = [sys.executable, "-m", "foreknow", "--help"]
    times = measure_median_times({"help": lambda: subprocess.run(command, capture_output=True, check=True)})
    print_table_row("foreknow --help", f"{times['help']:.2f} s")


def benchmark_step_overhead(task_name, rows, rules, methods):
    """Compare the time of a training step under each of `methods` with a step without rules, on the default encoder."""
    rows = random.Random(0).sample(rows, BATCH_COUNT * BATCH_SIZE)
    config_class = get_config_class(task_name)
    config = config_class(rules=rules)
    task = get_task(task_name)
    dataset = task.load_dataset(rows, config)
    examples = dataset.labelled
    model = ConstrainedNetwork(dataset.schema, task.create_network(dataset, examples, config).train(), dataset.rules)
    features = model.network.extract_features(examples)
    items = sorted(
        map(TrainingItem, examples, features, map(dataset.schema.encode_target, examples)),
        key=lambda item: len(item.features),
    )
    optimizer = torch.optim.AdamW(model.network.get_parameter_groups(None), fused=True)
    objectives = {
        name: BatchObjective(model, config_class(method=method), uses_soft_rules)
        for name, (method, uses_soft_rules) in {"baseline": ("decode", False), **methods}.items()
    }
    times = {name: [] for name in objectives}
    for _, start, (name, objective) in itertools.product(
        range(REPEAT_COUNT), range(0, len(items), BATCH_SIZE), objectives.items()
    ):
        batch = items[start : start + BATCH_SIZE]
        start_time = time.perf_counter()
        logits = model.network([item.features for item in batch], fast=True)
        objective.compute_labelled_loss(batch, logits, 0.5).backward()
        optimizer.step()
        optimizer.zero_grad()
        times[name].append(time.perf_counter() - start_time)
    mean_times = {
        name: torch.tensor(values).view(REPEAT_COUNT, -1)[WARMUP_COUNT:].median(0).values.mean().item()
        for name, values in times.items()
    }
    baseline_time = mean_times["baseline"]
    for name in methods:
        overhead = mean_times[name] / baseline_time - 1
        print_table_row(
            f"{task_name} step, {name}",
            f"{1e3 * mean_times[name]:.1f} ms, {overhead:+.1%} over {1e3 * baseline_time:.1f} ms",
        )


if __name__ == "__main__":
    benchmark_cold_processes()
    sentences = [example.values for example in read_conll(get_dataset_directory("conll2003") / "eng.train.gz")]
    methods = {
        "through the hard rules": ("through", False),
        "distil": ("distil", False),
        "through all nine soft rules too": ("through", True),
    }
    benchmark_step_overhead("tag", sentences, EXAMPLES_DIRECTORY / "entities.rules", methods)
    rule = '2: text matches "(?i)worst|boring" -> label = "0"\ntext matches "masterpiece" -> label = "1"'
    benchmark_step_overhead(
        "classify", read_sst2("train"), rule, {"through": ("through", False), "distil": ("distil", False)}
    )
