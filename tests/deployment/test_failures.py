"""SIGKILL, a full disk, corrupted files and missing encoders lose no data and produce a clear error."""

import csv
import json
import os
import resource
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from graph_samples import build_family_facts
from samples import generate_reviews, write_csv
from tiny_jobs import ENCODER_DIRECTORY, STORED_DIRECTORY, ForkedProcess, kill_at_file_operation, read_model_identity

import foreknow as fk
from foreknow.cli import main


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_killed_runs_resume_to_the_same_bytes(training_cases, model_directories, tmp_path):
    """Each run is killed at a checkpoint, or during its save if it has none. See also benchmarks/interruptions.py."""
    for name, case in training_cases.items():
        reference_directory = tmp_path / name / "whole"
        output_directory = shutil.copytree(model_directories["link"], tmp_path / name / "model")

        def train(output_directory, operation_index=None, case=case):
            with kill_at_file_operation(operation_index, output_directory) as operations:
                case.train(output_directory, overwrite=True)
            return operations

        reference_operations = ForkedProcess(partial(train, reference_directory)).get_result()
        checkpoint_indices = [
            index for index, (event, path) in enumerate(reference_operations) if path.endswith(".partial")
        ]
        save_operation_count = sum("weights-" in path for _, path in reference_operations)
        assert (
            ForkedProcess(
                partial(
                    train,
                    output_directory,
                    checkpoint_indices[len(checkpoint_indices) // 2] if checkpoint_indices else save_operation_count,
                )
            ).get_result()
            is None
        )
        assert read_model_identity(output_directory) == read_model_identity(model_directories["link"]) and fk.load(
            output_directory
        )
        assert ForkedProcess(partial(train, output_directory)).get_result()
        assert name == "solve" or read_model_identity(output_directory) == read_model_identity(reference_directory), (
            name
        )
        assert sorted(os.listdir(output_directory.parent)) == ["model", "whole"] and len(
            os.listdir(output_directory)
        ) == len(os.listdir(reference_directory))


def test_a_full_disk_during_save_preserves_the_previous_model(model_directories, tmp_path):
    def save():
        for name, directory in model_directories.items():
            model = fk.load(directory)
            output_directory = shutil.copytree(directory, tmp_path / name)
            before = sorted(output_directory.rglob("*"))
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            for size in {file.stat().st_size for file in before if file.suffix in (".json", ".safetensors")}:
                resource.setrlimit(resource.RLIMIT_FSIZE, (size - 20, limits[1]))
                with pytest.raises(fk.ForeknowError, match=r"Cannot write .*(too large|os error 27)"):
                    model.save(output_directory)
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                assert sorted(output_directory.rglob("*")) == before
            fk.load(output_directory)
        return True

    assert ForkedProcess(save).get_result()


def test_a_full_disk_during_a_checkpoint_or_output_is_reported(training_cases, model_directories, tmp_path):
    data = write_csv(tmp_path / "rows.csv", training_cases["table"].queries)

    def run_with_file_size_limit():
        with open(tmp_path / "errors", "w") as sys.stderr, open(tmp_path / "output", "w") as sys.stdout:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            training_exit_code = run_cli("train", "classify", data, "--epochs", 1, "--out", tmp_path / "model")
            return training_exit_code, run_cli("predict", model_directories["table"], data, "--json")

    assert ForkedProcess(run_with_file_size_limit).get_result() == (2, 2)
    errors = (tmp_path / "errors").read_text()
    assert "Error: Cannot write a checkpoint" in errors and "Error: Cannot write the results" in errors


def replace_content(path, content):
    """Write `content` to `path`, or delete the file if `content` is None."""
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)


def generate_corruptions(content):
    """Return `content` truncated, emptied and with one bit flipped, and None for a deleted file."""
    flipped = bytearray(content)
    flipped[-len(content[len(content) * 3 // 4 :].lstrip())] ^= 1
    return [content[: len(content) // 2], b"", bytes(flipped), None]


def test_corruption_of_any_file_is_rejected(model_directories, tmp_path):
    for name, directory in model_directories.items():
        model_directory = shutil.copytree(directory, tmp_path / name)
        for file in [*model_directory.rglob("*.json"), *model_directory.rglob("*.safetensors")]:
            content = file.read_bytes()
            for corrupted in generate_corruptions(content):
                replace_content(file, corrupted)
                with pytest.raises(fk.ForeknowError, match="damaged|holds no model.json") as error:
                    fk.load(model_directory)
                assert file.name in str(error.value)
            file.write_bytes(content.replace(b"\n", b"\r\n") if file.suffix == ".json" else content)
        fk.load(model_directory)


@pytest.mark.parametrize("name", ["tag", "answer", "image", "nodes", "solve"])
def test_missing_or_truncated_files_are_rejected_without_checksums(name, tmp_path):
    model_directory = shutil.copytree(STORED_DIRECTORY / f"format-1-{name}", tmp_path / "model")
    for file in [*model_directory.rglob("*.json"), *model_directory.rglob("*.safetensors")]:
        content = file.read_bytes()
        for corrupted in (content[: len(content) // 2], None)[: 1 + (file.name != "tokenizer_config.json")]:
            replace_content(file, corrupted)
            with pytest.raises(fk.ForeknowError):
                fk.load(model_directory)
        file.write_bytes(content)


@pytest.mark.parametrize("change", [{"foreknow_format": 99}, {"task": {"name": "dream"}}])
def test_a_model_from_a_later_release_is_rejected(change, tmp_path, capsys):
    manifest = shutil.copytree(STORED_DIRECTORY / "format-1-table", tmp_path / "model") / "model.json"
    manifest.write_text(text := json.dumps(json.loads(manifest.read_text()) | change))
    assert run_cli("predict", manifest.parent, "rows.csv") == 2 and "Upgrade foreknow" in capsys.readouterr().err
    if "foreknow_format" in change:
        assert run_cli("train", "classify", "rows.csv", "--out", manifest.parent) == 2
        assert "Upgrade foreknow" in capsys.readouterr().err and manifest.read_text() == text


def test_a_failed_encoder_download_preserves_the_previous_model(training_cases, model_directories, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, case in training_cases.items():
        if "encoder" in case.options:
            before = read_model_identity(model_directories[name])
            with pytest.raises(fk.ForeknowError, match="Cannot load the .* 'nobody/nothing'"):
                case.train(model_directories[name], encoder="nobody/nothing")
            assert read_model_identity(model_directories[name]) == before


def test_loading_executes_no_code_from_the_model_directory(tmp_path):
    model_directory = shutil.copytree(STORED_DIRECTORY / "format-1-tag", tmp_path / "model")
    encoder = next(model_directory.glob("weights-*/encoder"))
    marker_path = tmp_path / "ran"
    (encoder / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config = json.loads((encoder / "config.json").read_text())
    classes = ("AutoConfig", "AutoModel")
    custom_code_settings = {"auto_map": dict.fromkeys(classes, "custom.Own")}
    (encoder / "config.json").write_text(json.dumps(config | custom_code_settings))
    fk.load(model_directory)
    for setting in (
        custom_code_settings | {"model_type": "own"},
        {"attn_implementation": "a/b"},
        {"transformers_weights": "a.bin"},
    ):
        (encoder / "config.json").write_text(json.dumps(config | setting))
        with pytest.raises(fk.ForeknowError, match="custom code|asks for code"):
            fk.load(model_directory)
    (encoder / "config.json").write_text(json.dumps(config))
    (encoder / "model.safetensors").unlink()
    (encoder / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{marker_path}\nVw\ntR.".encode())
    with pytest.raises(fk.ForeknowError, match="safetensors"):
        fk.load(model_directory)
    assert not marker_path.exists()


def test_exported_text_is_escaped_against_spreadsheet_formulas(tmp_path, capsys):
    names = ["=1+1", "+A1", "-A1", "@SUM(1)", '"=1+1"', "x;=1+1", "x,=1+1", "-7"]
    model = fk.train("link", [*build_family_facts(1), *((name, "is", "odd") for name in names)], width=2, epochs=1)
    for suffix, separator in ((".csv", ","), (".tsv", "\t")):
        model.export(path := tmp_path / f"vectors{suffix}")
        with path.open(newline="") as file:
            rows = list(csv.reader(file, delimiter=separator))[1:]
        assert {row[0] for row in rows} >= {*(f"'{name}" for name in names[:5]), *names[5:]}
        assert np.array([row[1:] for row in rows], float) == pytest.approx(model.entity_vectors.numpy())
        assert '\n"x;=1+1"' in path.read_text()
    data = write_csv(
        tmp_path / "rows.csv",
        [row | {"note": "=1+1", "label": "@all"[: 2 + index % 2]} for index, row in enumerate(generate_reviews(4))],
    )
    fk.train("classify", data, encoder=ENCODER_DIRECTORY, epochs=1, out=tmp_path / "model")
    assert run_cli("predict", tmp_path / "model", data, "--keep", "note") == 0
    assert {line[:9] for line in capsys.readouterr().out.splitlines()} == {"'=1+1\t'@a"}
