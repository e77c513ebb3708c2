"""Loading by hub id, from two servers on loopback: a hub, and the one that it sends weights to."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support.commands import assert_refused

PREFIX = "/owner/name/resolve/main/"


class Files(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, name = self.server.hub, self.path.removeprefix(PREFIX)
        is_hub, wanted = self.server.server_port == hub.port, self.headers["Range"]
        hub.requests.append(
            SimpleNamespace(name=name, is_hub=is_hub, range=wanted, key=self.headers["Authorization"])
        )
        if hub.limits.get(name):
            return self.answer(429, b"Slow down", **hub.limits[name].pop(0))
        if name not in hub.files:
            return self.answer(404, b"Not found")
        if is_hub and name.endswith("weight.bin"):
            return self.answer(302, Location=f"http://127.0.0.1:{hub.other_port}{self.path}")
        start = int(wanted[6:-1]) if wanted and hub.takes_ranges else 0
        body = hub.files[name][start:]
        self.answer(206 if start else 200, body[: hub.cut.pop(name, None)], **{"Content-Length": len(body)})


@pytest.fixture
def hub(tiny_bundle):
    files = {
        str(path.relative_to(tiny_bundle)): path.read_bytes()
        for path in tiny_bundle.rglob("*")
        if path.is_file()
    }
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    hub = SimpleNamespace(files=files, requests=[], cut={}, limits={}, takes_ranges=True)
    hub.port, hub.other_port = (server.server_port for server in servers)
    hub.weights = min(name for name in files if name.endswith("weight.bin"))
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield hub
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def generate(swift, hub, tmp_path):
    place = "--endpoint", f"http://127.0.0.1:{hub.port}", "--storage", tmp_path
    ask = "--prompt", "Hi", "--max-tokens", 4
    return lambda name="owner/name": swift("generate", "--hub", name, *place, *ask, HF_TOKEN="made-up")


@pytest.fixture(scope="module")
def expected(swift, tiny_bundle):
    return swift("generate", tiny_bundle, "--prompt", "Hi", "--max-tokens", 4).out


def test_a_bundle_is_fetched_once_and_only_the_hub_sees_the_token(generate, hub, expected):
    assert generate().out == expected != ""
    assert {request.name for request in hub.requests} == set(hub.files)
    assert {(request.is_hub, request.key) for request in hub.requests} == {
        (True, "Bearer made-up"),
        (False, None),
    }
    hub.requests.clear()
    assert generate().out == expected and hub.requests == []


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_broken_download_goes_on_from_where_it_stopped(generate, hub, expected, takes_ranges):
    hub.cut[hub.weights], hub.takes_ranges = 5000, takes_ranges
    assert_refused(generate(), "Try again")
    whole = {request.name for request in hub.requests} - {hub.weights, "coremill.json"}
    hub.requests.clear()
    assert generate().out == expected
    assert {request.range for request in hub.requests if request.name == hub.weights} == {"bytes=5000-"}
    assert whole and whole.isdisjoint(request.name for request in hub.requests)


def test_a_file_with_another_hash_is_refused_and_not_kept(generate, hub, expected):
    sound = hub.files[hub.weights]
    hub.files[hub.weights] = sound[:-1] + bytes([sound[-1] ^ 1])
    assert_refused(generate(), hub.weights, "hash")
    hub.files[hub.weights] = sound
    assert generate().out == expected


def test_a_request_is_repeated_a_few_times_when_the_hub_asks_to_wait(generate, hub, expected):
    for limits in ([{"Retry-After": 0}] * 4, [{"RateLimit": '"resolvers";r=0;t=86400'}]):
        hub.limits["coremill.json"] = limits
        assert_refused(generate(), "429", "later")
        assert not limits
    hub.limits = {"coremill.json": [{"Retry-After": 1}], hub.weights: [{}, {"Retry-After": 0}]}
    assert generate().out == expected and not any(hub.limits.values())


def test_a_wrong_id_is_named(generate):
    assert_refused(generate("owner/other"), "404", "owner/other")
    assert_refused(generate("name"), "not a hub id")
