"""Chat templates in the forms that model families use, and a way to make a random model say a given text."""

import base64
import io

import numpy as np

from coremill.runtime.session import Session
from tests.support.checkpoints import SPECIAL_TOKENS, save_tiny, save_tokenizer
from tests.support.converting import convert_plain

# Thinking is left out of the history, so a later prompt parts from an earlier one's reply.
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant:
{%- if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"""
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Århus"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


def convert_tool_model(folder, name="tools", context=1024):
    """Returns the bundle's path, transformers' model and its tokenizer."""
    model = save_tiny(folder / "source")
    tokenizer = save_tokenizer(folder / "source", SPECIAL_TOKENS, TOOL_TEMPLATE)
    tokenizer.add_tokens(MARKS)
    tokenizer.save_pretrained(folder / "source")
    return (
        convert_plain(folder / "source", folder / name, context=context, batch=32).path,
        model,
        tokenizer,
    )


def script(monkeypatch, ids):
    """Every reply favours these ids in turn. The sampler and all that follows it still run."""
    generate = Session.generate

    def scripted(session, logits, choose, propose=None):
        wanted = iter(ids)
        return generate(
            session,
            logits,
            lambda scores: choose(scores + 99 * (np.arange(len(scores)) == next(wanted, -1))),
            propose,
        )

    monkeypatch.setattr(Session, "generate", scripted)


def user(content):
    return {"role": "user", "content": content}


def image_part(picture):
    picture.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
