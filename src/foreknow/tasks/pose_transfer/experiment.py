"""`compare` for `repose`."""

import os

import numpy as np

from foreknow.data.sources import Data
from foreknow.evaluation.comparison import ExampleDescription
from foreknow.evaluation.generators import GeneratorExperiment
from foreknow.evaluation.metrics import Metric
from foreknow.evaluation.splits import TEST_FRACTION, check_test_count, split_groups
from foreknow.tasks.pose_transfer.config import PoseTransferConfig
from foreknow.tasks.pose_transfer.dataset import (
    PosePair,
    PoseTransferDataset,
    exclude_targets,
    group_by_figure,
    read_labelled_pairs,
)
from foreknow.tasks.pose_transfer.network import PoseGenerator
from foreknow.tasks.pose_transfer.objective import PoseTransferObjective


class PoseTransferExperiment(GeneratorExperiment[PoseGenerator, PosePair]):
    """Compares the SSIM. The test split and the bootstrap both keep the pairs of one figure together."""

    metric = Metric("ssim", has_exact_match=False)

    def __init__(self, data: Data, test: Data, config: PoseTransferConfig) -> None:
        super().__init__(config)
        pairs = read_labelled_pairs(data)
        if test is None:
            pairs, test_pairs = split_groups(group_by_figure(pairs), TEST_FRACTION, config.seed)
        else:
            test_pairs = read_labelled_pairs(test, len(pairs[0].pose))
        pairs = exclude_targets(pairs, test_pairs, "test")
        check_test_count(len(test_pairs), len(pairs))
        groups = group_by_figure(test_pairs)
        self.holdout = config.holdout
        self.dataset = PoseTransferDataset.from_pairs(pairs, config)
        self.group_starts = np.cumsum([0, *map(len, groups[:-1])])
        self.scored_examples = [pair for group in groups for pair in group]
        self.test_examples = [
            ExampleDescription(pair.source_location, *map(os.path.basename, (pair.image_path, pair.target_path)))
            for pair in self.scored_examples
        ]
        # Read every file now, so that an invalid one is reported before the first seed has been trained.
        PoseTransferObjective(pairs, test_pairs, self.dataset.image_size).compute_fingerprint(uses_constraint=True)

    def build_objective(self, seed: int) -> PoseTransferObjective:
        return PoseTransferObjective(*self.dataset.split_validation(self.holdout, seed), self.dataset.image_size)

    def format_score(self, score: float) -> str:
        return f"SSIM {score:.3f}"
