import pytest
import torch
from tiny_jobs import build_training_cases


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="session")
def training_cases(tmp_path_factory):
    return build_training_cases(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def model_directories(training_cases, tmp_path_factory):
    """The saved model of each training case. Training them also imports the modules that forked processes need."""
    if torch.cuda.is_available():
        pytest.skip("CUDA cannot be used after a fork. Run them with CUDA_VISIBLE_DEVICES empty.")
    directory = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
        for name, case in training_cases.items():
            case.train(directory / name)
    return {name: directory / name for name in training_cases}
