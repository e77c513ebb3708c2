"""Named models, and clients that wait long for their turn."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.chats import user
from tests.support.commands import assert_refused, run
from tests.support.servers import serving

pytestmark = pytest.mark.slow

# The server's own minutes, as a fraction of a second.
HASTY = "import coremill.server.queueing as queueing; queueing.QUIET_SECONDS = 0.2"


def test_a_model_takes_the_name_that_it_is_given(tiny_bundle, tmp_path):
    odd = shutil.copytree(tiny_bundle, tmp_path / "bits=8")
    with serving(f"owner/name={tiny_bundle}", odd) as (url, _):
        client = openai.OpenAI(base_url=url, api_key="unused")
        assert [model.id for model in client.models.list()] == ["owner/name", "bits=8"]
        assert client.chat.completions.create(model="owner/name", messages=[user("a")], max_tokens=1).choices
    assert_refused(run("serve", f"={tiny_bundle}"), "lacks its name")


def test_requests_outwait_their_clients_timeout(tiny_bundle, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HASTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with serving(f"tiny={tiny_bundle}") as (url, _):
        client = openai.OpenAI(base_url=url, api_key="unused", timeout=1.5, max_retries=0)

        def ask(number):
            asked = {"model": "tiny", "messages": [user("Hi")], "n": 6, "logit_bias": {"2": -100}}
            if number % 2:
                return client.chat.completions.create(**asked).choices[-1].finish_reason
            return list(client.chat.completions.create(**asked, stream=True))[-1].choices[0].finish_reason

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(4))) == ["length"] * 4
