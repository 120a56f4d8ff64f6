"""Learned constraints compared with other critic objectives at equal generator updates, as in Hu et al. 2018.

    python generators.py infill
    python generators.py repose
    python generators.py repose --split dev --seeds 1 --weights 0.01 0.1 --methods base learned

Each repose variant writes a contact sheet to results/. The variants of a seed start from the same pretrained
generator, and use the same batches and learning rates.
"""

import argparse
import functools
import resource
import time

import numpy as np
import pose_pairs
import torch
from common import (
    RESULTS_DIRECTORY,
    compute_paired_differences,
    format_confidence_interval,
    get_column,
    get_dataset_directory,
    load_or_compute,
    print_table_row,
)

from foreknow.io.examples import read_examples
from foreknow.io.images import resolve_image_paths
from foreknow.runtime.devices import choose_device
from foreknow.tasks.infilling.config import InfillingConfig
from foreknow.tasks.infilling.dataset import InfillingDataset, read_segments
from foreknow.tasks.infilling.model import InfillingModel
from foreknow.tasks.infilling.objective import InfillingObjective
from foreknow.tasks.pose_transfer.config import PoseTransferConfig
from foreknow.tasks.pose_transfer.dataset import ImageSize, PoseTransferDataset, read_pairs, stack_images
from foreknow.tasks.pose_transfer.model import PoseTransferModel
from foreknow.tasks.pose_transfer.objective import PoseTransferObjective
from foreknow.tasks.pose_transfer.part_segmentation import PartSegmenter
from foreknow.training.checkpoint import Checkpoints
from foreknow.training.context import TrainingContext
from foreknow.training.generator import GeneratorTraining
from foreknow.training.trainer import Trainer

TEMPLATES = ["____ out of 10 .", "the acting ____ , but the story ____ .", "____ i have ever seen !"]
DEV_SENTENCE_COUNT = 2000
TEST_SENTENCE_COUNT = 4000
IMAGE_SIZE = 64
PART_COUNT = len(pose_pairs.PART_NAMES)
VALIDATION_MODEL_SEED = 1234
VALIDATION_MODEL_STEPS = 1500
INFERENCE_BATCH_SIZE = 50
CONTACT_SHEET_SIZE = 12


class InfillStudy:
    """Infilling on movie reviews. Dev is the start of the training file, and test the start of the test file."""

    methods = ("base", "binary", "reward", "learned")
    metrics = ("perplexity",)
    config_class = InfillingConfig

    def __init__(self, split, size):
        train, test = (
            [sentence for sentence, _ in read_segments(get_dataset_directory("reviews") / f"{name}.tsv.gz", None)]
            for name in ("train", "test")
        )
        self.train_examples = train[DEV_SENTENCE_COUNT:][:size]
        self.evaluation_examples = train[:DEV_SENTENCE_COUNT] if split == "dev" else test[:TEST_SENTENCE_COUNT]

    def build_objective(self, config):
        return InfillingObjective(InfillingDataset(self.train_examples), config, config.seed)

    def measure_generator(self, training, name):
        samples = InfillingModel(training.generator).predict(TEMPLATES, seed=0)
        return {
            "perplexity": training.objective.to_metric(training.compute_score(self.evaluation_examples)),
            "drawn": get_column(samples, "prediction"),
        }


class PoseTransferStudy:
    methods = ("base", "fixed", "learned")
    metrics = ("ssim", "overlap")
    config_class = PoseTransferConfig

    def __init__(self, split, size):
        self.directory = RESULTS_DIRECTORY / "poses"
        if not (self.directory / "judge.csv").exists():
            pose_pairs.write_pose_dataset(self.directory)
        self.table_path = self.directory / f"{split}.csv"
        self.train_examples = list(read_pairs(self.directory / "train.csv", True))[:size]
        self.evaluation_examples = list(read_pairs(self.table_path, True))

    def build_objective(self, config):
        dataset = PoseTransferDataset.from_pairs(self.train_examples, config)
        return PoseTransferObjective(*dataset.split_validation(config.holdout, config.seed), dataset.image_size)

    def load_part_masks(self, pairs):
        """Return the part index of each pixel of the targets, `(pairs, height, width)`; 0 is the background."""
        image_size = ImageSize(IMAGE_SIZE, IMAGE_SIZE)
        grey_levels = np.stack(
            [image_size.read_mask_colors(pair.mask_path, pair.source_location) % 256 for pair in pairs]
        )
        return torch.from_numpy(grey_levels // pose_pairs.GREY_LEVEL_STEP)

    @functools.cached_property
    def validation_model(self):
        """A wider part segmenter for evaluation only, trained on separate characters and with a separate seed."""
        pairs = list(read_pairs(self.directory / "judge.csv", True))
        torch.manual_seed(VALIDATION_MODEL_SEED)
        validation_model = PartSegmenter(PART_COUNT + 1, 32)
        part_masks = self.load_part_masks(pairs)
        image_size = ImageSize(IMAGE_SIZE, IMAGE_SIZE)
        images = stack_images([image_size.read_pixels(pair.target_path, pair.source_location) for pair in pairs])
        batches = iter(lambda: torch.randint(len(pairs), (16,)).tolist(), None)
        groups = [{"params": list(validation_model.parameters()), "lr": 5e-3}]
        trainer = Trainer(validation_model, VALIDATION_MODEL_SEED, Checkpoints(RESULTS_DIRECTORY / "judge", "judge"))
        trainer.fit(
            "Validation model",
            groups,
            batches,
            lambda batch, _: validation_model.compute_loss(images[batch], part_masks[batch]),
            VALIDATION_MODEL_STEPS,
        )
        return validation_model

    def compute_part_iou(self, images):
        """Return the mean over parts of the intersection over union of the parsed masks and the true masks."""
        validation_model = self.validation_model
        with torch.no_grad():
            predicted_masks = torch.cat(
                [validation_model(batch).argmax(-1) for batch in images.split(INFERENCE_BATCH_SIZE)]
            )
        predicted_masks = predicted_masks.repeat_interleave(2, 1).repeat_interleave(2, 2)
        true_masks = self.load_part_masks(self.evaluation_examples)
        ious = [
            ((predicted_masks == part) & (true_masks == part)).sum()
            / ((predicted_masks == part) | (true_masks == part)).sum()
            for part in range(1, PART_COUNT + 1)
        ]
        return float(np.mean(ious))

    def measure_generator(self, training, name):
        generator = training.generator
        model = PoseTransferModel(generator, training.objective.image_size)
        table = [
            example.values
            for example in resolve_image_paths(read_examples(self.table_path, ()), "image", self.table_path)
        ]
        contact_sheet_rows = [
            table[index] for index in np.random.default_rng(0).choice(len(table), CONTACT_SHEET_SIZE, replace=False)
        ]
        model.predict(
            [values | {"target": str(self.directory / values["target"])} for values in contact_sheet_rows],
            out=RESULTS_DIRECTORY / name,
        )
        images, poses, targets = training.objective.load_batch(self.evaluation_examples, generator.device)
        batches = zip(images.split(INFERENCE_BATCH_SIZE), poses.split(INFERENCE_BATCH_SIZE))
        with torch.no_grad():
            generated = torch.cat([generator(*batch, mixed_precision=True)[0] for batch in batches])
        overlaps = {
            "overlap": self.compute_part_iou(generated.clamp(0, 1)),
            "overlap_of_the_truth": self.compute_part_iou(targets),
        }
        return {"ssim": training.compute_score(self.evaluation_examples), **overlaps}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["infill", "repose"])
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--weights", nargs="+", type=float, default=[None])
    parser.add_argument("--examples", type=int, help="the maximum number of training examples")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--learning-rate", type=float)
    args = parser.parse_args()
    study = {"infill": InfillStudy, "repose": PoseTransferStudy}[args.task](args.split, args.examples)
    variants = [
        (method, weight)
        for method in args.methods or study.methods
        for weight in ([None] if method == "base" else args.weights)
    ]

    @functools.lru_cache(1)
    def run_pretraining(seed):
        config = study.config_class(seed=seed, epochs=args.epochs, learning_rate=args.learning_rate)
        start_time = time.process_time()
        context = TrainingContext(choose_device(None), seed)
        training = GeneratorTraining(study.build_objective(config), config, context)
        training.run_pretraining()
        return training, time.process_time() - start_time

    def get_result(method, weight, seed):
        name_parts = (args.task, args.split, args.examples, args.epochs, args.learning_rate, method, weight, seed)
        name = "-".join(str(part) for part in name_parts if part is not None)

        def compute_result():
            pretrained, pretraining_seconds = run_pretraining(seed)
            start_time = time.process_time()
            training = pretrained.clone()
            report = training.run_final_stage(method, weight)
            cost = {
                "cpu": pretraining_seconds + time.process_time() - start_time,
                "peak": resource.getrusage(0).ru_maxrss / 1e6,
            }
            return report | cost | study.measure_generator(training, name)

        return load_or_compute(name, compute_result)

    results_by_seed = [[get_result(*variant, seed) for variant in variants] for seed in range(args.seeds)]
    results = dict(zip(variants, zip(*results_by_seed)))
    print_table_row("Method", *(f"{metric} | gain" for metric in study.metrics), "Effective samples", "CPU seconds")
    for (method, weight), runs in results.items():
        scale = 1 if args.task == "infill" else 100
        cells = [
            format_confidence_interval(values, scale)
            for metric in study.metrics
            for values in (get_column(runs, metric), compute_paired_differences(runs, metric, results[variants[0]]))
        ]
        effective_samples = np.mean([run_result.get("effective_samples", np.nan) for run_result in runs])
        print_table_row(
            f"{method} {weight or ''}", *cells, float(effective_samples), round(np.mean(get_column(runs, "cpu")))
        )


if __name__ == "__main__":
    main()
