"""A loaded model predicts offline, from threads and in forked workers."""

import http.client
import json
import os
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
import threadpoolctl
import torch
from paths import ROOT_DIRECTORY
from tiny_jobs import ForkedProcess

import foreknow as fk


def split_into_requests(queries):
    """Return six requests of 1 to 6 rows from `queries`, which is a list of rows or a dict of columns."""
    rows = [dict(zip(queries, row)) for row in zip(*queries.values())] if isinstance(queries, dict) else queries
    return [rows[start : 2 * start + 1] for start in range(6)]


def is_close(actual, expected):
    """Compare nested results with a tolerance, because the encoder's padding depends on the questions in its cache."""
    if isinstance(actual, dict):
        return actual.keys() == expected.keys() and all(is_close(actual[key], expected[key]) for key in actual)
    if isinstance(actual, list):
        return len(actual) == len(expected) and all(map(is_close, actual, expected))
    return actual == (pytest.approx(expected, abs=1e-4) if isinstance(actual, float) else expected)


def test_concurrent_predictions_match_sequential_ones_offline(training_cases, model_directories):
    def reject_network_access(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            network_attempts.append(arguments)
            raise OSError("Network access is disabled in this test.")

    def run():
        sys.addaudithook(reject_network_access)
        sys.setswitchinterval(1e-5)
        threadpoolctl.threadpool_limits(2, "blas")
        initial_thread_pools = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            for name, case in training_cases.items():
                reference_model, shared_model = pool.map(fk.load, [model_directories[name]] * 2)
                requests = split_into_requests(case.queries)
                explain = "explain" in shared_model.config_class.prediction_options
                actual = list(pool.map(shared_model.predict, requests * 2, [explain] * (2 * len(requests))))
                expected = [reference_model.predict(rows, explain) for rows in requests] * 2
                assert is_close(actual, expected) if case.task == "answer" else actual == expected, name
        return network_attempts, threadpoolctl.threadpool_info() == initial_thread_pools

    network_attempts = []
    assert ForkedProcess(run).get_result() == ([], True)


def test_workers_forked_before_and_after_a_first_prediction(training_cases, model_directories):
    def predict():
        torch.ones(1_000_000).exp()  # Large enough for OpenMP, which these tiny models might not reach.
        return [model.predict(training_cases[name].queries) for name, model in models.items()]

    thread_count = torch.get_num_threads()
    models = {name: fk.load(directory) for name, directory in model_directories.items()}
    torch.set_num_threads(2)
    try:
        before_first_prediction = ForkedProcess(predict).get_result()
        expected = predict()
        assert is_close(before_first_prediction, expected) and is_close(ForkedProcess(predict).get_result(20), expected)
    finally:
        torch.set_num_threads(thread_count)


def test_the_wsgi_example_serves_non_image_models_and_rejects_file_paths(
    training_cases, model_directories, monkeypatch
):
    def send_request(value):
        body = json.dumps(value).encode()
        statuses = []
        environ = {"CONTENT_LENGTH": len(body), "wsgi.input": BytesIO(body)}
        (response,) = example["app"](environ, lambda status, headers: statuses.append(status))
        return [*statuses, json.loads(response)]

    for name, case in training_cases.items():
        if name in ("image", "repose"):
            continue
        monkeypatch.setenv("MODEL", str(model_directories[name]))
        example = runpy.run_path(ROOT_DIRECTORY / "examples/serve.py")
        rows = split_into_requests(case.queries)[2]
        assert send_request(rows) == ["200 OK", fk.load(model_directories[name]).predict(rows)], name
        assert send_request(__file__) == ["400 Bad Request", {"error": "Send a JSON list of examples."}]
        for invalid_request in ([], [None], [[]], [{}], [1.5], [{"x": {"y": []}}], [__file__], [[__file__]]):
            status, response = send_request(invalid_request)
            assert status in ("200 OK", "400 Bad Request")
            assert "forked workers" not in str(response), "The response quotes the docstring of this file."


def test_the_wsgi_example_under_gunicorn(training_cases, model_directories):
    def serve():
        os.chdir(ROOT_DIRECTORY)  # gunicorn records the working directory at import time.
        from gunicorn.app.wsgiapp import run

        command = next(line for line in page.splitlines() if "serve:app" in line)
        sys.argv = [*command.split()[1:], "--no-control-socket", "--bind", f"fd://{listener.fileno()}"]
        run()

    def send_request(rows):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=30)
        connection.request("POST", "/", json.dumps(rows))
        return json.load(connection.getresponse())

    page = (ROOT_DIRECTORY / "docs/deployment.md").read_text(encoding="utf-8")
    assert page.split("```python\n")[1].split("```")[0] in (ROOT_DIRECTORY / "examples/serve.py").read_text()
    model = fk.load(model_directories["tag"])
    requests = split_into_requests(training_cases["tag"].queries)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as pool:
        server = ForkedProcess(serve, MODEL=str(model_directories["tag"]), PWD=str(ROOT_DIRECTORY)).process
        try:
            assert is_close(list(pool.map(send_request, requests)), list(map(model.predict, requests)))
        finally:
            server.terminate()
            server.join()
