"""What a request leaves behind."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from coremill import CoremillError
from coremill.server.bodies import ModelRequest, json_body
from coremill.server.queueing import queued_route
from coremill.server.service import Service


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_refused_request_frees_what_it_held_without_the_garbage_collector(no_collector, tmp_path):
    held = []

    def answer(body, bundle, client):
        large = np.zeros(1)
        held.append(weakref.ref(large))
        raise CoremillError("Too long.")

    app = Starlette(routes=[queued_route("/", json_body(ModelRequest), answer, "prompt")])
    app.state.service = Service({"tiny": SimpleNamespace(folder=tmp_path)}, max_body=1000, max_queue=1)
    with TestClient(app) as client:
        assert client.post("/", json={"model": "tiny"}).json()["error"]["message"] == "Too long."
        assert held[0]() is None
