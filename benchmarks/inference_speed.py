"""Forward and backward time through the public API, compared with KLay and pytorch-crf. Results must match."""

import argparse
import operator
import random
from functools import reduce

import klay
import torch
from common import get_dataset_directory, measure_median_times, measure_with_best_thread_count, print_table_row
from pysdd.sdd import SddManager, Vtree
from torch.nn.functional import logsigmoid
from torchcrf import CRF

import foreknow as fk

BATCH_SIZE = 128
MAX_HIERARCHY_DEPTH = 6
FORBIDDEN_TRANSITION_SCORE = -1e4


def generate_hierarchy(size):
    """Return the parent of each label except the root 0, in a random tree that is numbered depth first."""
    rng = random.Random(0)
    parents = []
    path = [0]
    for label in range(1, size):
        del path[max(1, min(len(path) - rng.choice([0, 1, 1, 2]) + rng.choice([0, 1]), MAX_HIERARCHY_DEPTH)) :]
        parents.append(path[-1])
        path.append(label)
    return parents


def make_cnf_builder(clauses):
    """Return a function that builds the SDD of `clauses`, which are lists of DIMACS literals, in a given manager."""

    def build(manager):
        return reduce(operator.and_, (reduce(operator.or_, map(manager.literal, clause)) for clause in clauses))

    return build


def build_exactly_one(manager, variables):
    none_true = manager.true()
    one_true = manager.false()
    for variable in reversed(variables):
        literal = manager.literal(variable)
        one_true = (one_true & ~literal) | (none_true & literal)
        none_true = none_true & ~literal
    return one_true


def build_digit_sum(manager):
    """Return the SDD of a + b = c. Variables 1-10 and 11-20 are the one-hot digits, and 21-39 their one-hot sum."""
    groups = [range(1, 11), range(11, 21), range(21, 40)]
    formula = reduce(operator.and_, (build_exactly_one(manager, group) for group in groups))
    return formula & make_cnf_builder([(-1 - a, -11 - b, 21 + a + b) for a in range(10) for b in range(10)])(manager)


def build_klay_modules(variable_count, build, vtree_types, use_compile):
    """Yield `(variant, module, circuit or None)` for each vtree type, before and after PySDD's vtree minimization."""
    for vtree_type in vtree_types:
        manager = SddManager.from_vtree(Vtree(variable_count, list(range(1, variable_count + 1)), vtree_type))
        sdd = build(manager)
        sdd.ref()
        for suffix in ("", ", minimised"):
            for _ in range(3 if suffix else 0):
                manager.minimize_limited()
            circuit = klay.Circuit()
            circuit.add_sdd(sdd)
            yield vtree_type + suffix, circuit.to_torch_module("log", compile=False), circuit if use_compile else None


def compare_with_klay(name, rules, logits, to_literal_weights, build, vtree_types, use_compile):
    """Time `rules` and KLay's fastest variant. `to_literal_weights` maps logits to KLay's two inputs."""
    leaves = list(logits.values()) if isinstance(logits, dict) else [logits]

    def run_foreknow():
        value = rules(logits).log_partition
        return value, torch.autograd.grad(value.sum(), leaves)

    def wrap_peer(module):
        def run():
            value = module(*to_literal_weights(logits)).flatten()
            return value, torch.autograd.grad(value.sum(), leaves)

        return run

    modules = {
        variant: module_and_circuit
        for variant, *module_and_circuit in build_klay_modules(
            to_literal_weights(logits)[0].shape[1], build, vtree_types, use_compile
        )
    }
    trial_times = measure_median_times({variant: wrap_peer(module) for variant, (module, _) in modules.items()}, 0.3)
    fastest_variant = min(trial_times, key=trial_times.get)
    module, circuit = modules[fastest_variant]
    functions = {"foreknow": run_foreknow, "KLay": wrap_peer(module)}
    if circuit is not None:
        functions["compiled"] = wrap_peer(circuit.to_torch_module("log", compile=True))
    for run in functions.values():
        torch.testing.assert_close(run(), run_foreknow(), atol=2e-3, rtol=1e-4)
    times = measure_with_best_thread_count(functions)
    foreknow_time = times.pop("foreknow")
    peer_summary = ", ".join(f"{variant} {1e3 * seconds:.3g}" for variant, seconds in times.items())
    print_table_row(
        name, 1e3 * foreknow_time, f"{peer_summary} ({fastest_variant})", f"{min(times.values()) / foreknow_time:.1f}x"
    )


def benchmark_circuits(use_compile):
    def benchmark_labels(name, label_count, text, build, vtree_types):
        rules = fk.Rules(text, fk.Labels(f"x{index}" for index in range(label_count)))
        logits = torch.randn(BATCH_SIZE, label_count)
        compare_with_klay(
            name,
            rules,
            logits.requires_grad_(),
            lambda x: (logsigmoid(x), logsigmoid(-x)),
            build,
            vtree_types,
            use_compile,
        )

    text = f"exactly 1 of ({', '.join(f'x{index}' for index in range(100))})"
    benchmark_labels(
        "exactly one of 100",
        100,
        text,
        lambda manager: build_exactly_one(manager, range(1, 101)),
        ["balanced", "right"],
    )
    edges = list(enumerate(generate_hierarchy(500), 1))
    text = "\n".join(f"x{child} -> x{parent}" for child, parent in edges)
    build = make_cnf_builder([(-child - 1, parent + 1) for child, parent in reversed(edges)])
    benchmark_labels("hierarchy of 500", 500, text, build, ["balanced", "right"])
    text = (get_dataset_directory("road_r") / "requirements_dimacs.txt").read_text()
    build = make_cnf_builder([list(map(int, line.split()[:-1])) for line in text.splitlines()[1:] if line.strip()])
    benchmark_labels("ROAD-R", 41, text, build, ["balanced", "right"])

    outputs = {"first": fk.Classes(range(10)), "second": fk.Classes(range(10)), "total": fk.Classes(range(19))}
    logits = {key: torch.randn(BATCH_SIZE, len(output), requires_grad=True) for key, output in outputs.items()}

    def to_literal_weights(logits):
        positive = torch.cat([class_logits.log_softmax(-1) for class_logits in logits.values()], dim=1)
        return positive, torch.zeros_like(positive)

    rules = fk.Rules("first + second = total", outputs)
    compare_with_klay(
        "sum of two digits", rules, logits, to_literal_weights, build_digit_sum, ["balanced", "right"], use_compile
    )


def benchmark_chain():
    entity_types = [f"T{index}" for index in range(8)]
    tags = ["O", *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in "BI")]
    text = "\n".join(
        f'forall i: tag[i] = "I-{entity_type}" -> tag[i-1] in ("B-{entity_type}", "I-{entity_type}")'
        for entity_type in entity_types
    )
    rules = fk.Rules(text, fk.Tags(tags))
    crf = CRF(len(tags), batch_first=True).requires_grad_(False)
    allowed = torch.tensor([[tag[0] != "I" or previous_tag[2:] == tag[2:] for tag in tags] for previous_tag in tags])
    crf.transitions.copy_(torch.where(allowed, 0, FORBIDDEN_TRANSITION_SCORE))
    crf.start_transitions.copy_(crf.transitions[0])
    crf.end_transitions.zero_()
    logits = torch.randn(64, 40, len(tags), requires_grad=True)
    mask = torch.ones(64, 40, dtype=torch.bool)

    def add_gradient(value):
        return value, torch.autograd.grad(value.sum(), logits)

    def compute_crf_partition():
        """Compute only the normalizer, so that the peer's time excludes the score of the target path."""
        return crf._compute_normalizer(logits.log_softmax(-1).transpose(0, 1), mask.T)

    tasks = {
        "chain, partition": (
            lambda: add_gradient(rules(logits, mask).log_partition),
            lambda: add_gradient(compute_crf_partition()),
        ),
        "chain, decoding": (
            torch.no_grad()(lambda: rules(logits, mask).mode),
            torch.no_grad()(lambda: crf.decode(logits, mask)),
        ),
    }
    for name, (run_foreknow, run_peer) in tasks.items():
        torch.testing.assert_close(
            run_foreknow(), torch.tensor(run_peer()) if "decoding" in name else run_peer(), atol=1e-4, rtol=1e-4
        )
        times = measure_with_best_thread_count({"foreknow": run_foreknow, "peer": run_peer})
        print_table_row(
            name,
            1e3 * times["foreknow"],
            f"pytorch-crf {1e3 * times['peer']:.3g}",
            f"{times['peer'] / times['foreknow']:.1f}x",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="also run KLay with torch.compile, which takes minutes")
    torch.manual_seed(0)
    print_table_row("Task", "foreknow, ms", "Peer, ms", "Ratio")
    benchmark_chain()
    benchmark_circuits(parser.parse_args().compiled)
