"""Runs a page of the manual as a reader would: each block in turn, in one folder.

`COREMILL_MANUAL_PYTHON` names the Python of another installation to run it with, such as a wheel's.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("COREMILL_MANUAL_PYTHON", sys.executable))
# A server stays up for the rest of the page.
SHELL = """
def _shell(code):
    import atexit, subprocess, time, urllib.request

    if not code.startswith("coremill serve"):
        subprocess.run(["bash", "-eo", "pipefail", "-c", code], check=True)
        return
    atexit.register((server := subprocess.Popen(code.split())).terminate)
    while server.poll() is None:
        try:
            return urllib.request.urlopen("http://127.0.0.1:8000/health").close()
        except OSError:
            time.sleep(0.2)
"""


def blocks(page, *languages):
    """(language, code) for each block in one of those languages."""
    found = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text("utf-8"))
    return [(language, code) for language, code in found if language in languages]


def run_python(folder, *arguments, stdin=b""):
    environment = os.environ | {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"}
    if Path(sys.executable) != PYTHON:
        environment.pop("PYTHONPATH", None)
    done = subprocess.run([PYTHON, *arguments], cwd=folder, env=environment, input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return done.stdout.decode()


def run_page(page, folder):
    """Runs its commands and its Python, but for those that install or test coremill. Returns what they print."""
    script = [SHELL]
    for language, code in blocks(page, "sh", "python"):
        commands = re.sub(r"(?m)^(pip install|make) .*\n", "", code)
        script.append(f"_shell({commands!r})" if language == "sh" else code)
    return run_python(folder, "-c", "\n".join(script))


def say(path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    subprocess.run(
        ["espeak-ng", "-s", "140", "-w", path, "The meeting is at seven in the morning."], check=True
    )
    return path


def heard(samples):
    """What whisper-tiny makes of 16 kHz samples in transformers. It mishears espeak-ng's voice."""
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", "openai/whisper-tiny")(samples)["text"].strip()


def lay_out_inputs(page, folder):
    """Makes the files that a page names. A model that is gated or too large is a tiny random one, under its hub id."""
    text = (ROOT / page).read_text("utf-8")
    if "speech.wav" in text:
        say(folder / "speech.wav")
    if "sample.txt" in text:
        (folder / "sample.txt").write_text((ROOT / "LICENSE").read_text("utf-8")[:3000], "utf-8")
    if "surya-ocr-2" in text:
        from PIL import Image, ImageDraw

        from tests.support.surya import ruled_page, save_surya, taught_surya

        save_surya(folder / "datalab-to/surya-ocr-2", taught_surya())
        ruled_page().save(folder / "page.png")
        ImageDraw.Draw(invoice := Image.new("RGB", (512, 512), "white")).text(
            (60, 200), "Total $42.00", "black", font_size=48
        )
        invoice.save(folder / "invoice.png")
    if "plapre-pico" in text:
        from tests.support.plapre import save_plapre
        from tests.support.sound import save_sound

        save_plapre(folder / "syvai/plapre-pico")
        names = "frothywater/kanade-25hz-clean", "FunAudioLLM/CosyVoice2-0.5B", "microsoft/wavlm-base-plus"
        for source, name in zip(save_sound(folder / "sound").values(), names, strict=True):
            shutil.copytree(source, folder / name)
    if "d1a-e2b" in text:
        from tests.support.d1a import save_d1a

        shutil.copytree(save_d1a(folder / "scratch").folder, folder / "JohnP1/d1a-e2b-mlx-q8")
