"""Distributed training gives the same model as training in a single process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from samples import ANIMAL_RULES, generate_animals, write_csv
from tiny_jobs import ForkedProcess, find_free_port, kill_at_file_operation, run_distributed

import foreknow as fk
from foreknow.nn.base import Dropout
from foreknow.nn.table import TableNetwork
from foreknow.runtime.launcher import get_launch_info
from foreknow.tasks.registry import TASKS

DETERMINISTIC_OPTIONS = {
    "answer": {"fact_dropout": 0.0},
    "graftnet": {"fact_dropout": 0.0},
    "sampled nodes": {"neighbours": 99},
}
"""These cases sample dropout masks and neighbours independently on each rank, so that randomness is disabled."""


def train_and_record_gradients(case, output_directory=None, disable_dropout=False, **overrides):
    """Train in float32. Return the flattened gradient of each step, and the predictions for `case.queries`."""
    step_gradients = []
    clip = torch.nn.utils.clip_grad_norm_

    def record_and_clip(parameters, *arguments, **options):
        step_gradients.append(
            torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None])
            .numpy()
            .copy()
        )
        return clip(parameters, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", record_and_clip)
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        if disable_dropout:
            patch.setattr(Dropout, "forward", lambda self, values: values)
            patch.setattr(torch, "rand_like", torch.zeros_like)
            for module in ("nn.path_reasoning", "nn.graftnet"):
                patch.setattr(f"foreknow.graph.{module}.dropout", lambda values, *_: values)
        return step_gradients, case.train(output_directory, **overrides).predict(case.queries)


def assert_gradients_close(step_gradients, expected, name):
    for gradient, expected_gradient in zip(step_gradients, expected, strict=True):
        assert np.linalg.norm(gradient - expected_gradient) <= 1e-3 * np.linalg.norm(expected_gradient), name


@pytest.mark.parametrize("prefix", ["OMPI_COMM_WORLD", "PMI"])
def test_mpirun_processes_form_a_group_only_if_master_addr_is_set(monkeypatch, prefix):
    monkeypatch.setattr(os, "environ", {f"{prefix}_RANK": "1", f"{prefix}_SIZE": "2"})
    assert get_launch_info()[:2] == (0, 1)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    assert get_launch_info()[:2] == (1, 2)


def test_every_task_has_a_training_case(training_cases):
    assert {case.task for case in training_cases.values()} == set(TASKS)


def test_two_processes_match_one_at_every_step(training_cases, model_directories, tmp_path):
    def train(directory=None):
        return {
            name: train_and_record_gradients(
                case,
                directory and directory / name,
                name in DETERMINISTIC_OPTIONS,
                **DETERMINISTIC_OPTIONS.get(name, {}),
            )
            for name, case in training_cases.items()
        }

    single_process = train()
    rank_zero, rank_one = run_distributed(lambda: train(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(training_cases)
    for name, (step_gradients, predictions) in rank_zero.items():
        assert step_gradients or name in ("solve", "forecast")
        assert_gradients_close(step_gradients, single_process[name][0], name)
        assert predictions == rank_one[name][1] and len(list((tmp_path / name).glob("weights-*"))) == 1


def test_batches_are_sharded_even_if_smaller_than_the_world_size(training_cases, model_directories, monkeypatch):
    batch_sizes = []
    forward = TableNetwork.forward

    def record_batch_size(self, features, fast=False):
        batch_sizes.extend([len(features)] * self.training)
        return forward(self, features, fast)

    def train():
        small_batch_gradients = [
            train_and_record_gradients(training_cases["table"], batch_size=2, epochs=0.2, unlabelled=None)[0]
        ]
        small_batch_gradients += [train_and_record_gradients(training_cases["link"], batch_size=2, epochs=0.1)[0]]
        batch_sizes.clear()
        fk.train("classify", generate_animals(24), batch_size=12, epochs=1, holdout=0)
        return small_batch_gradients, batch_sizes

    monkeypatch.setattr(TableNetwork, "forward", record_batch_size)
    expected, single_process_sizes = train()
    for small_batch_gradients, shard_sizes in run_distributed(train, 3):
        assert (single_process_sizes, shard_sizes) == ([12, 12], [4, 4])
        for step_gradients, expected_gradients in zip(small_batch_gradients, expected):
            assert_gradients_close(step_gradients, expected_gradients, "small batches")


def test_an_error_is_raised_on_every_rank(model_directories, tmp_path):
    (tmp_path / "notes.txt").touch()

    def train():
        with pytest.raises(fk.ForeknowError, match="different data or options"):
            fk.train("classify", generate_animals(20, int(os.environ["RANK"])), epochs=1)
        with pytest.raises(fk.ForeknowError, match="exists and is not a model"):
            fk.train("classify", generate_animals(20), out=tmp_path)
        return True

    assert run_distributed(train) == [True, True]


def test_when_one_rank_is_killed_the_other_stops_and_both_resume(training_cases, model_directories, tmp_path):
    def train(operation_index=None):
        with kill_at_file_operation(operation_index, tmp_path):
            try:
                return training_cases["table"].train(tmp_path / "model").predict(generate_animals(9))
            except fk.ForeknowError as error:
                return str(error)

    killed_result, survivor_result = run_distributed(lambda: train(9))
    assert killed_result is None and "Communication with another process failed" in survivor_result
    assert list(tmp_path.glob("model.checkpoint/*.safetensors"))
    assert run_distributed(train) == run_distributed(
        lambda: training_cases["table"].train().predict(generate_animals(9))
    )


def test_concurrent_saves_are_serialized_and_load_always_succeeds(model_directories, tmp_path):
    model = fk.load(model_directories["table"])
    model.save(tmp_path)
    writers = [ForkedProcess(lambda: len([model.save(tmp_path) for _ in range(15)])) for _ in range(2)]
    while not all(writer.receiver.poll() for writer in writers):
        fk.load(tmp_path)
    assert [writer.get_result() for writer in writers] == [15, 15]
    assert len(list(tmp_path.iterdir())) == 2 and fk.load(tmp_path).predict(generate_animals(3)) == model.predict(
        generate_animals(3)
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchrun_prints_one_report(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("fewer than two GPUs")
    (tmp_path / "my.rules").write_text(ANIMAL_RULES)
    data = write_csv(tmp_path / "rows.csv", generate_animals(40))
    launcher_arguments = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    )
    train_arguments = (
        f"-m foreknow train classify rows.csv --rules my.rules --epochs 3 --device {device} --out model --json"
    )
    process = subprocess.run(
        [sys.executable, *launcher_arguments.split(), *train_arguments.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["model"] == "model" and process.stderr.count("Training on all labels") == 1
    single_process_model = fk.train("classify", data, rules=ANIMAL_RULES, epochs=3, device=device)
    actual, expected = (
        [row["probability"] for row in model.predict(data)]
        for model in (fk.load(tmp_path / "model"), single_process_model)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_model_trained_on_a_gpu_predicts_the_same_on_the_cpu(training_cases, tmp_path):
    for name, case in training_cases.items():
        if case.task not in ("solve", "forecast"):
            actual = case.train(tmp_path / name, device="cuda").predict(case.queries)
            expected = fk.load(tmp_path / name, "cpu").predict(case.queries)
            for prediction, expected_prediction in zip(actual, expected, strict=True):
                assert prediction.get("probability") == pytest.approx(
                    expected_prediction.get("probability"), abs=0.05
                ), name
