"""The programs in `examples/`, with real weights."""

import re

import pytest
import soundfile
import soxr

from tests.support.manual import ROOT, heard, run_python, say
from tests.support.servers import serving

pytestmark = pytest.mark.hub
EXAMPLES = ROOT / "examples"


def test_search_finds_a_note_that_shares_no_word_with_the_question(tmp_path):
    (tmp_path / "notes.txt").write_text("Buy lemons.\n\nOur ferry leaves at noon.\nCall a dentist.\n")
    printed = run_python(tmp_path, EXAMPLES / "search_notes.py", "notes.txt", "When does the boat depart?")
    assert printed.splitlines()[0].endswith("Our ferry leaves at noon.")


def test_a_record_is_extracted_and_an_agent_calls_its_tool(tmp_path):
    printed = run_python(tmp_path, EXAMPLES / "extract_record.py", "Ada is 36, and lives in Oslo.")
    assert printed == "Person(name='Ada', age=36, city='Oslo')\n"
    with serving(tmp_path / "smollm2") as (url, _):
        assert run_python(tmp_path, EXAMPLES / "agent.py", url) == "Rome: sun, 24 degrees\n"


def test_captions_follow_the_sound(tmp_path):
    samples, rate = soundfile.read(say(tmp_path / "speech.wav"), dtype="int16")
    sound = 2 * (samples.tobytes() + bytes(4 * rate))
    printed = run_python(tmp_path, EXAMPLES / "live_captions.py", str(rate), stdin=sound)
    (_, first), (start, second) = re.findall(r"\[(.*)\] (.*)", printed)
    assert first == second == heard(soxr.resample(samples / 32768, rate, 16000))
    assert float(start) == pytest.approx(len(samples) / rate + 2, abs=1)
