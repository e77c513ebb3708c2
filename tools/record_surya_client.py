"""Record what Surya's own client asks, and what it makes of scripted replies, for the Python and Swift tests.

Run it in an environment that has `surya-ocr` 0.22.1: `python tools/record_surya_client.py`.
"""

import base64
import io
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace as Fields
from typing import Any

from PIL import Image

OUTPUT = Path(__file__).parents[1] / "tests/vectors/surya_client.json"
SIZE = 300, 420
# Left, top, right, bottom and grey level. Lines of ink fill the top half; then come a flat band and bare paper.
INK = [[20, top, 280, top + 3, 30] for top in range(10, 210, 9)] + [
    [0, 250, 300, 320, 120],
    [150, 380, 152, 382, 0],
]


def div(label: str, inner: str, box: str = "50 20 950 200") -> str:
    return f'<div data-bbox="{box}" data-label="{label}">{inner}</div>'


def entries(*rows: tuple[Any, ...]) -> str:
    return json.dumps([dict(zip(("label", "bbox", "count"), row, strict=False)) for row in rows])


def scripts(labels: list[str]) -> dict[str, tuple[str, list[str]]]:
    """Return each case's task and replies."""
    good, loop = div("Text", "<p>Two goats.</p>"), div("Text", "<p>" + "and so on " * 9)[:-6]
    hidden_loop = loop + "and that is all that there is to say of it.</p></div>"[-50:]
    blank = ["100 650 900 720", "0 850 1000 1000", "1200 1200 1300 1300"]
    layout = entries(
        ("Section-Header", "50 20 950 101", 20),
        ("Text", blank[0], 50),
        ("Image", "100 620 900 740", 0),
        ("Table", "33 250 967 480", 9000),
    )
    broken = [
        "<p>a<br>b<br/>c</br><b>open <i>twice</b> out</u></p><hr>",
        "<P CLASS='x' align=center>R&amp;D &lt;5&gt; AT&T &quot;q&quot; &#233;&#x4e2d; a&nbsp;b 1 < 2 > 0</P>",
        ' bare &amp; loose <input type="checkbox" checked> <img alt=\'say "hi"\'> <a href="?a=1&b=2">é́</a> ',
        div("Text", '<span data-bbox="1 2 3 4">inner</span>'),
        "<ul>\n  <li>one<li>two</ul>  \n <pre>a\n  <b>b</b>   <i>c</i></pre><span/><math>a<b</math>",
    ]
    strays = [
        "Here it is: <p>" + good + "</p>",
        '<div data-label="Text">no box</div><div data-bbox="1 2 3 4">no label</div>',
        div("Text", "three", "1 2 3")
        + div("Text", "words", "a b c d")
        + div("Poem", "new", "900.5 400 100 20"),
        div("Text", "<p>cut short")[:-6],
    ]
    table = [("Row", "0 0 1000 333"), (" Row", "0 333 600 1000"), ("Cell", "1 2 3 4"), ("Row", "1 2")]
    table += [("Col", "0 0 600 1000"), ("Col", "600,0,1000,1000")]
    return {
        "every label": ("page", ["".join(div(label, f"<p>{label}</p>") for label in labels)]),
        "every label on blank paper": (
            "page",
            ["".join(div(label, "<p>?</p>", blank[1]) for label in labels)],
        ),
        "blank boxes": ("page", ["".join(div("Text", "<p>?</p>", box) for box in blank) + good]),
        "broken markup": ("page", ["".join(div("Form", inner) for inner in broken)]),
        "stray markup in a fence": ("page", ["```html\n" + "".join(strays) + "\n```\n"]),
        "repeats that are no loop": (
            "page",
            [div("Text", "." * 40 + "<br/>" * 30 + "The end. " * 4) + good + "." * 16],
        ),
        "one loop": ("page", [good + "." * 17, good]),
        "a loop before the last characters": ("page", [hidden_loop] * 4),
        "loops to the end": (
            "page",
            [*[loop] * 4, layout, "```html\n<h1>Goats</h1>\n```", loop, "<table></table>"],
        ),
        "an empty reply": ("page", ["", layout, "<h1>Goats</h1>", " <table></table>\n"]),
        "no layout either": ("page", ["", '[{"label": "Text", "bbox": "1 2']),
        "a blank page": ("page", [""]),
        "layout": ("layout", ["[" + '{"label": "Text"}, ' * 9, "```json\n" + layout + "\n```"]),
        "odd layout": (
            "layout",
            [entries(("Form", [10, 20, 500.5, 400]), ("Text", "1 2 3", 5), ("Code-Block", "9 9 900 99", -4))],
        ),
        "table": ("table", [entries(*table)]),
        "no table": ("table", ["There is none."]),
    }


def record(task: str, replies: list[str], ink: list[list[int]]) -> dict[str, Any]:
    from surya.inference.backends.openai_client import chat_completions_batch
    from surya.layout import LayoutPredictor
    from surya.recognition import RecognitionPredictor
    from surya.table_rec import TableRecPredictor

    requests: list[dict[str, Any]] = []

    def create(messages: list[Any], max_tokens: int, temperature: float, top_p: float, **others: Any) -> Any:
        image, text = messages[0]["content"]
        sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
        picture = {"size": sent.size, "sum": sum(sent.tobytes())}
        sampling = {"temperature": round(temperature, 6), "top_p": top_p} if temperature else {}
        schema = "response_format" in others
        requests.append(
            {"instruction": text["text"], "max_tokens": max_tokens, "schema": schema} | picture | sampling
        )
        logprobs = Fields(content=[{"logprob": math.log(share)} for share in (1, 1 / len(requests))])
        choice = Fields(message=Fields(content=replies[len(requests) - 1]), logprobs=logprobs)
        return Fields(choices=[choice], usage=None)

    client = Fields(chat=Fields(completions=Fields(create=create)))
    manager = Fields(generate=lambda batch: chat_completions_batch(batch, client, "surya", max_workers=1))
    page = Image.new("RGB", SIZE, "white")
    for left, top, right, bottom, level in ink:
        page.paste((level,) * 3, (left, top, right, bottom))
    predictor = {"page": RecognitionPredictor, "layout": LayoutPredictor, "table": TableRecPredictor}[task]
    (result,) = predictor(manager)([page])
    assert len(requests) == len(replies), replies
    found = result.model_dump(exclude={"raw", "html", "mode"})
    return {"task": task, "size": SIZE, "ink": ink, "replies": replies, "requests": requests, "result": found}


def main() -> None:
    from surya.inference.prompts import LAYOUT_JSON_SCHEMA, LAYOUT_LABEL_SET
    from surya.inference.util import scale_to_fit

    cases = [
        {"name": name, **record(task, replies, [] if name == "a blank page" else INK)}
        for name, (task, replies) in scripts(LAYOUT_LABEL_SET).items()
    ]
    draw = random.Random(0)
    sizes = [
        (1587, 2245),
        (3072, 2048),
        (4000, 4000),
        (1, 1),
        (14, 70),
        (42, 2000),
        (300000, 25),
        (20, 400000),
    ]
    sizes += [(int(2 ** draw.uniform(5, 13)), int(2 ** draw.uniform(8, 13))) for _ in range(40)]
    resized = [[*size, *scale_to_fit(Image.new("L", size)).size] for size in sizes]
    lines = ",\n".join(map(json.dumps, cases))
    schema = json.dumps(LAYOUT_JSON_SCHEMA)
    OUTPUT.write_text(f'{{"resized": {resized},\n"layout_schema": {schema},\n"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
