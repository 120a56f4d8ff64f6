"""A checkpoint is used only by the run that wrote it, and only if it has the current layout."""

import itertools
import json

import torch
from safetensors.torch import save_file
from torch import nn

from foreknow.training.checkpoint import Checkpoints
from foreknow.training.trainer import Trainer


def train_weight(checkpoints):
    """Minimize (weight - 1)² from 0. Return the final weight and the steps that were run."""
    network = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(network.weight)
    steps = []

    def compute_loss(batch, step):
        steps.append(step)
        return (network.weight - 1).square().sum()

    groups = [{"params": [network.weight], "lr": 0.1}]
    Trainer(network, 0, checkpoints).fit("Training", groups, itertools.repeat(None), compute_loss, 3)
    return network.weight.item(), steps


def test_a_finished_stage_is_skipped_only_for_the_same_fingerprint(tmp_path):
    weight, steps = train_weight(Checkpoints(tmp_path, "first"))
    assert 0 < weight < 1
    assert steps == [0, 1, 2]
    assert train_weight(Checkpoints(tmp_path, "first")) == (weight, [])
    assert train_weight(Checkpoints(tmp_path, "second")) == (weight, steps)


def test_a_checkpoint_without_a_layout_version_is_ignored(tmp_path):
    state = {"step": 3, "kept_step": 3, "best": None, "finished": True}
    metadata = {"fingerprint": "run", "state": json.dumps(state)}
    save_file({"now/weight": torch.tensor([[5.0]])}, tmp_path / "stage-1.safetensors", metadata)
    assert train_weight(Checkpoints(tmp_path, "run")) == train_weight(Checkpoints(None, ""))
