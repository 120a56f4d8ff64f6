"""Serves a model over HTTP. POST a JSON list of examples to get a list of predictions.

MODEL=model gunicorn --preload --workers 2 --threads 4 examples.serve:app
"""

import json
import os
from wsgiref.types import StartResponse, WSGIEnvironment

import foreknow as fk

MAX_BODY_BYTES = 1_000_000
model = fk.load(os.environ["MODEL"], device="cpu")


def handle_request(environ: WSGIEnvironment) -> tuple[str, object]:
    try:
        content_length = int(environ.get("CONTENT_LENGTH") or 0)
        if not 0 < content_length <= MAX_BODY_BYTES:
            raise ValueError(f"Content-Length must be from 1 to {MAX_BODY_BYTES:,}, got {content_length}.")
        examples = json.loads(environ["wsgi.input"].read(content_length))
        if not isinstance(examples, list):  # predict would treat a string as a file path.
            raise ValueError("Send a JSON list of examples.")
        return "200 OK", model.predict(examples)
    except (ValueError, RecursionError, fk.ForeknowError) as error:
        return "400 Bad Request", {"error": str(error)}


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    status, result = handle_request(environ)
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(result).encode()]
