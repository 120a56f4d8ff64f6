import copy
import json

import numpy as np
import pytest
import torch
from figures import draw_figure, write_pairs
from paths import STORED_DIRECTORY
from PIL import Image

import foreknow as fk
from foreknow.io.keypoints import KeypointReader
from foreknow.tasks.pose_transfer.config import PoseTransferConfig
from foreknow.tasks.pose_transfer.dataset import PosePair, exclude_targets, group_by_figure, read_labelled_pairs
from foreknow.tasks.pose_transfer.experiment import PoseTransferExperiment
from foreknow.tasks.pose_transfer.objective import PoseTransferObjective
from foreknow.tasks.pose_transfer.part_segmentation import PartAgreementCritic, PartSegmenter, assign_nearest_keypoints
from foreknow.tasks.pose_transfer.similarity import compute_figure_ssim

POSE = [5, 4, 2, 11, 12, 2]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), 130)


@pytest.fixture(scope="module")
def model(pairs):
    return fk.train("repose", pairs, epochs=8)


def predict_pixels(model, path, pose=POSE):
    return np.asarray(model.predict([{"image": str(path), "keypoints": pose}])[0]["prediction"], float)


def test_it_moves_new_figures(model, tmp_path):
    scores = model.evaluate(write_pairs(tmp_path, 20, seed=1))
    assert scores["ssim"] > 0.7 and scores["mean_absolute_error"] < 0.08 and scores["examples"] == 20


def test_the_result_follows_the_keypoints_and_keeps_the_colours(model, tmp_path):
    colours = [(150, 20, 20), (20, 20, 150)]
    poses = [[(5, 4), (11, 12)], [(11, 4), (5, 12)]]
    draw_figure(colours, [(8, 4), (8, 12)])[0].save(tmp_path / "source.png")
    for pose, other_pose in (poses, poses[::-1]):
        pixels = predict_pixels(model, tmp_path / "source.png", [[*point, 2] for point in pose])
        error, wrong_pose_error, wrong_colour_error = (
            np.abs(pixels - np.asarray(draw_figure(*arguments)[0])).mean()
            for arguments in ((colours, pose), (colours, other_pose), (colours[::-1], pose))
        )
        assert error < wrong_pose_error / 2 and error < wrong_colour_error


def test_evaluate_matches_the_errors_of_the_predicted_images(model, tmp_path):
    table = write_pairs(tmp_path, 20, seed=1)
    generated = np.stack([result["prediction"] for result in model.predict(table)]) / 255
    targets = np.stack([Image.open(tmp_path / f"1-{index}b.png").convert("RGB") for index in range(20)]) / 255
    ssim = compute_figure_ssim(*(torch.from_numpy(images).movedim(-1, 1) for images in (generated, targets)))
    expected = {"ssim": ssim.mean().item(), "mean_absolute_error": np.abs(generated - targets).mean(), "examples": 20}
    assert model.evaluate(table) == pytest.approx(expected, abs=2e-3)


def test_the_critic_scores_the_target_highest():
    torch.manual_seed(0)
    target, noise = torch.rand(2, 1, 3, 16, 16)
    draws = torch.stack([target.lerp(noise, weight) for weight in (0.0, 0.3, 1.0)])
    exact, near, far = PartAgreementCritic(PartSegmenter(3))(draws, None, target)[:, 0].tolist()
    assert exact == pytest.approx(0, abs=1e-6) and exact > near > far


def test_substitute_masks_label_the_pixels_near_each_present_keypoint():
    mask = assign_nearest_keypoints(torch.tensor([[[0.75, 0.25], [torch.nan, torch.nan], [0.25, 0.75]]]), 16, 16)[0]
    assert (mask[4, 12], mask[12, 4], mask[8, 8]) == (1, 3, 0) and 2 not in mask


def test_ssim_matches_its_definition_on_the_bounding_box():
    generated = torch.rand(1, 3, 24, 32).double()
    target = torch.ones(1, 3, 24, 32).double()
    target[..., 4:14, 9:20] = 0.9 * torch.rand(3, 10, 11)
    values = []
    for colour, y, x in np.ndindex(3, 4, 5):
        a, b = (image[0, colour, 4 + y : 11 + y, 9 + x : 16 + x].flatten().numpy() for image in (generated, target))
        (aa, ab), (_, bb) = np.cov(a, b)
        luminance = (2 * a.mean() * b.mean() + 1e-4) / (a.mean() ** 2 + b.mean() ** 2 + 1e-4)
        values.append(luminance * (2 * ab + 9e-4) / (aa + bb + 9e-4))
    assert compute_figure_ssim(generated, target).item() == pytest.approx(np.mean(values))
    assert compute_figure_ssim(*torch.ones(2, 1, 3, 16, 16)).item() == pytest.approx(1, abs=1e-3)


def test_every_image_mode_gives_the_same_result(model, tmp_path):
    image, parts = draw_figure([(40, 40, 40), (120, 120, 120)], [(8, 4), (6, 12)])
    image.save(tmp_path / "plain.png")
    image.convert("L").save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    clear = np.dstack([image, np.full((16, 16), 255, np.uint8)]) * (np.asarray(parts)[..., None] > 0)
    Image.fromarray(clear).save(tmp_path / "clear.png")
    exif = Image.Exif()
    exif[274] = 6
    image.rotate(90).save(tmp_path / "turned.png", exif=exif)
    expected = predict_pixels(model, tmp_path / "plain.png")
    for name in ("grey", "deep", "clear", "turned"):
        assert np.array_equal(predict_pixels(model, tmp_path / f"{name}.png"), expected), name
    image.resize((37, 51), Image.Resampling.NEAREST).rotate(90, expand=True).save(tmp_path / "odd.jpg", exif=exif)
    odd = predict_pixels(model, tmp_path / "odd.jpg", (np.reshape(POSE, (2, 3)) * (37 / 16, 51 / 16, 1)).tolist())
    assert odd.shape == (51, 37, 3)
    assert np.abs(np.asarray(Image.fromarray(odd.astype(np.uint8)).resize((16, 16))) - expected).mean() < 12


def test_keypoints_in_every_notation(tmp_path):
    flat = [5, 4, 2, 0, 0, 0, 11.5, 12, 1]
    images = [{"id": 1, "file_name": "x/a.png"}, {"id": 2, "file_name": "b.png"}]
    annotations = [{"image_id": 2, "keypoints": POSE}, {"image_id": 1, "keypoints": flat}]
    files = {"one": {"keypoints": flat}, "bare": flat, "all": {"images": images, "annotations": annotations}}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    cells = [flat, np.reshape(flat, (3, 3)), {"keypoints": flat}, json.dumps(flat), "5 4 2 0 0 0 11.5 12 1"]
    cells += ["[[5, 4], [-1, -1], [11.5, 12]]", "(5,4);(null,null);(11.5,12)", "5,4,-1,-1,11.5,12"]
    for cell in [*cells, *(f"{name}.json" for name in files)]:
        pose = KeypointReader(tmp_path / "pairs.csv").read(cell, "directory/a.png", (16, 16), "")
        np.testing.assert_array_equal(pose, [[5, 4], [np.nan, np.nan], [11.5, 12]], str(cell))


@pytest.mark.parametrize(
    "image, keypoints, message",
    [
        ("0-0a.png", "", "keypoints are missing"),
        ("0-0a.png", "0 0 0 0 0 0", "keypoints are missing"),
        ("0-0a.png", "5 4 2", "there are 1 keypoints, and a pose has 2"),
        ("0-0a.png", "5 4 2 17 3 2", "keypoint 2, at x = 17 and y = 3, is outside"),
        ("0-0a.png", "5 -4 2 7 3 2", "keypoint 1, .* is outside"),
        ("0-0a.png", "0.5 0.4 2 0.1 0.3 2", "fractions"),
        ("0-0a.png", "5 4 2 7 3", "x, y and visibility"),
        ("0-0a.png", "head", "x, y and visibility"),
        ("0-0a.png", "none.json", "Cannot read"),
        ("none.png", "5 4 2 7 3 2", "cannot read the image"),
        ("pairs.csv", "5 4 2 7 3 2", "no known format"),
        ("", "5 4 2 7 3 2", "path is blank"),
    ],
)
def test_a_bad_row_is_named(model, pairs, image, keypoints, message):
    path = pairs.with_name("bad.csv")
    path.write_text(f"Image,Pose,Target\n0-0a.png,5 4 2 7 3 2,0-0b.png\n{image},{keypoints},0-0b.png\n")
    for call in (lambda: model.predict(path), lambda: fk.train("repose", path, epochs=1)):
        with pytest.raises(fk.ForeknowError, match=f"bad.csv, line 3: .*{message}"):
            call()


def test_predict_writes_images_and_a_sheet(model, pairs, tmp_path):
    model.save(tmp_path / "model")
    paths = [result["prediction"] for result in fk.load(tmp_path / "model").predict(pairs, out=tmp_path / "new")]
    assert len(set(paths)) == 130 and len(list((tmp_path / "new").iterdir())) == 131
    with Image.open(paths[0]) as first, Image.open(tmp_path / "new/contact-sheet.png") as sheet:
        assert np.array_equal(first, next(model.stream(pairs))["prediction"])
        assert sheet.getpixel((2 * 128 + 64, 18 + 32)) == first.getpixel((8, 4))


@pytest.mark.parametrize("has_masks", [True, False])
def test_each_method_changes_the_generator(pairs, has_masks):
    if not has_masks:
        text = pairs.read_text().replace(",parts", ",other", 1)
        pairs = pairs.with_name("unmasked.csv")
        pairs.write_text(text)
    models = [fk.train("repose", pairs, epochs=0.5, method=method) for method in ("base", "fixed", "learned")]
    assert len({model.generator.head.weight.sum().item() for model in models}) == 3
    assert 1 < models[2].report["effective_samples"] <= 4


def test_a_step_on_the_constraint_alone_raises_the_score_of_the_draws(model, pairs):
    torch.manual_seed(0)
    generator = copy.deepcopy(model.generator)
    constraint = fk.Learned(PartAgreementCritic(PartSegmenter(3)), sees_truth=True, fit="fixed")
    objective = PoseTransferObjective(read_labelled_pairs(pairs), (), model.image_size)
    optimizer = torch.optim.Adam(generator.head.parameters(), lr=3e-4)
    scores = []
    for _ in range(4):
        result = objective.compute_step(generator, np.arange(8), 0, 4)
        scores.append(constraint.critic(result.draws, None, result.targets).mean().item())
        optimizer.zero_grad()
        constraint(result.draws, truth=result.targets).generator_loss().backward()
        optimizer.step()
    assert scores[0] < scores[-1] < 0


def test_masks_in_many_colours_are_refused(pairs):
    rows = pairs.read_text().replace("m.png", "a.png")
    pairs.with_name("blurred.csv").write_text(rows)
    with pytest.raises(fk.ForeknowError, match=r"blurred.csv, line \d+: .* over 32 colours"):
        fk.train("repose", pairs.with_name("blurred.csv"), method="learned")


def test_the_pairs_of_a_figure_form_one_group():
    rows = [
        PosePair("", f"{name}{index}", None, None, f"{name}{index + 1}", "")
        for name in "abcdefghij"
        for index in range(3)
    ]
    assert sorted({row.image_path[0] for row in group} for group in group_by_figure(rows)) == [
        {name} for name in "abcdefghij"
    ]
    assert len(group_by_figure(rows[:6])) == 6


def test_compare_reports_the_scores_of_separately_trained_models(pairs):
    test = write_pairs(pairs.parent, 30, seed=2, name="test.csv")
    result = fk.compare("repose", pairs, test=test, epochs=1, weight=1e6, seeds=2)
    baseline, constrained = (
        fk.train("repose", pairs, epochs=1, seed=1, **options).evaluate(test)["ssim"]
        for options in ({}, {"method": "learned", "weight": 1e6})
    )
    # `compare` scores in mixed precision, so the tolerance is a fraction of the difference between the variants.
    tolerance = abs(baseline - constrained) / 4
    assert result.without[1] == pytest.approx(baseline, abs=tolerance)
    assert result.with_knowledge[1] == pytest.approx(constrained, abs=tolerance)
    assert result.examples == 30 and result.without == pytest.approx(result.scores_without)
    assert result.gain.mean == pytest.approx(np.mean(result.with_knowledge) - np.mean(result.without))


def test_compare_holds_out_a_quarter_of_the_figures(pairs):
    experiment = PoseTransferExperiment(pairs, None, PoseTransferConfig(method="fixed"))
    test_paths, training_paths = (
        {pair.image_path for pair in part} for part in (experiment.scored_examples, experiment.dataset.pairs)
    )
    assert (len(test_paths), len(test_paths | training_paths), len(training_paths)) == (32, 130, 98)


def test_the_format_1_model_predicts_as_before_and_after_saving(tmp_path):
    expected = np.asarray(Image.open(STORED_DIRECTORY / "format-1-repose.png"))
    draw_figure([(200, 30, 30), (20, 40, 150)], [(8, 4), (6, 12)])[0].save(source := tmp_path / "figure.png")
    migrated = fk.load(STORED_DIRECTORY / "format-1-repose")
    migrated.save(tmp_path / "model")
    for model in (migrated, fk.load(tmp_path / "model")):
        assert np.abs(predict_pixels(model, source) - expected).max() <= 1


def test_on_poses(data, tmp_path):
    from pose_pairs import write_pose_dataset

    directory = write_pose_dataset(tmp_path, {"train": (40, 4), "dev": (10, 2)})
    assert fk.train("repose", directory / "train.csv", size=32, epochs=6).evaluate(directory / "dev.csv")["ssim"] > 0.3


def test_scored_targets_are_not_trained_on():
    pairs = [PosePair("", "a.png", np.zeros((1, 2)), (16, 16), f"{index}.png", "") for index in range(3)]
    assert [pair.target_path for pair in exclude_targets(pairs, pairs[1:], "dev")] == ["0.png"]
    with pytest.raises(fk.ForeknowError, match="Every training target is also a target in `dev`"):
        exclude_targets(pairs, pairs, "dev")
