"""Chat templates that swift-jinja misreads, public ones, and transformers' rendering of either."""

import subprocess
import sys
from datetime import datetime
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

DATE = "2024-02-29T15:04:05"
VARIABLES = {
    "messages": [],
    "yes": True,
    "nothing": None,
    "word": "é😀<\x7f",
    "spec": {"z": "two words", "a": [1, 2.5, "it's", None], "on": False, "none": {}},
    "odd": ["'\"\\\n\t", "\x00\x85\u00ad\u2028\U000e0041é", 1e-7, 1e16, 9.1e15, -0.0],
    "step": {"call": 1, "filter": 2},
}
# Each gives another text or an error with swift-jinja 2.4.2, unless it is normalised or Swift replaces a filter.
MISREAD = {
    "comment-dash-before": "one \n{#- note #}\ntwo",
    "comment-dash-after": "{# note -#} \n two",
    "brace-before-block": "{\n {%- if yes %}1{% endif %}}",
    "brace-before-value": "f{ {{- 1 }}}",
    "final-newline": "{{ 1 }}\n",
    "crlf": "{% if yes %}\r\none\r\n{% endif %}\r\ntwo",
    "line-separators": "one\u2028two\x85{{ '\x0b' }}\nthree",
    "escapes": r"{{ '\u00e5\x41\101' }}",
    "plus-sign": "\t{%+ if yes +%}\n1{% endif %}",
    "raw": "{% raw %}{% if %} {{- x -}} {% endraw %}",
    "delimiters-in-a-string": "{{ 'a -%} b {{- c %}\n  {% d' }}",
    "mark-after-a-quote": "{{ '\u0301a\\n\u0301' }}\u200d{{ '\u0600' }}",
    "variable-named-call": "{% for call in [1, 2] %}{% set filter = call %}{{ filter }}{% endfor %}",
    "variable-named-join": "{% set join = yes %}{% set length = 1 %}{{ join }}{{ word | length + length }}",
    "parameter-named-call": "{% macro m(call=1) %}{{ call }}{% endmacro %}{{ m(call=2) }}",
    "attribute-named-call": "{% set n = namespace(call=step.call) %}{% set n.call = n.call + 1 %}{{ n.call }}",
    "boolean": "{{ yes }} {{ yes | string }}",
    "none": "{{ nothing }} {{ nothing | string }}",
    "dictionary": "{{ spec }} {{ spec | string }} {{ {1: 'a'} }}",
    "list": "{{ odd }}",
    "concatenation": "{{ 'is ' ~ yes ~ nothing ~ missing }}",
    "join": "{{ spec.a | join('|') }} {{ [spec, spec] | join(d='+', attribute='a.3') }}",
    "trim": "{{ yes | trim }}{{ '\x1c a\u200b ' | trim }}{{ 'xax'.strip('x') }}",
    "capitalize": "{{ 'sYSTEM'.capitalize() }}",
    "tojson": "{{ spec | tojson }} {{ odd | tojson }}",
    "tojson-separators": "{{ spec | tojson(separators=(';', '=')) }}",
    "tojson-sorted": "{{ spec | tojson(sort_keys=true) }} {{ {10: 1, 9: 2} | tojson(sort_keys=true) }}",
    "tojson-ascii": "{{ [word, 1] | tojson(ensure_ascii=true) }}{{ word | tojson(true) }}",
    "tojson-indent": "{{ spec | tojson(indent=2) }}{{ [1] | tojson(indent=0) }}{{ [1] | tojson(false, '\t') }}",
    "default": "{{ '' | default('a', true) }}{{ missing | d }}{{ nothing | default('b') }}",
    "keys": "{{ spec | list | join }}",
    "tests": "{{ spec is sequence }}{{ missing is iterable }}{{ yes is number }}{{ 1 is string }}",
    "loop-over-undefined": "{% for x in missing %}1{% else %}2{% endfor %}",
    "loop-condition": "{% for k, v in spec.items() if v %}{{ loop.index }}{{ k }}"
    "{{ ',' if not loop.last }}{% endfor %}",
}
# The stand-in for swift-jinja renders these rightly as they are.
OTHERS = {
    "loop-scope": "{% set a = 0 %}{% for x in [1, 0] %}{% if x %}{% set a = 5 %}{% endif %}{{ a }}{% endfor %}{{ a }}",
    "precedence": "{{ 2 * odd | length }} {{ -1 | abs }} {{ 1 ~ 2 is even }} "
    "{{ 5 - (2 - 1) }} {{ 3 > 2 > 1 }} {{ 1e3 }}",
    "conditions": "{{ (1 if yes else 2) if (missing is defined) else (not (yes and nothing) or 0) }}{{ 1 if null }}",
    "slices": "{{ spec.a[1:] }}{{ spec.a[::-1] }}{{ spec.a[:-1] }}{{ spec.a.0 }}{{ {'a': {'b': 1}}.a.b }}",
    "blocks": "{% set a %} x {% endset %}{% filter upper %}{{ a }}{% endfilter %}{% set b, c = 1, 2 %}{{ c }}",
    "caller": "{% macro m(a) %}{{ caller(a) }}{% endmacro %}{% call(b) m(1) %}<{{ b }}>{% endcall %}",
    "controls": "{% for x in range(5) %}{% if x == 1 %}{% continue %}"
    "{% elif x == 3 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "generation": "{% generation %} a {% endgeneration %}",
    "date": "{{ strftime_now('%d %b %Y, %A %I:%M %p %j%Z %%') }}",
}

_SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["°C", "°F"], "description": "It's the <unit>."},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which.", "default": None},
        "place": {"type": "object", "properties": {"exact": {"type": "boolean"}}, "required": ["exact"]},
    },
    "required": ["unit"],
}
_TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Asks.", "parameters": _SCHEMA}} for n in "ab"
]
_ARGUMENTS = {"unit": "°C", "days": [1, 2.0], "place": {"exact": True}, "soon": False, "note": None}
_CALLS = [
    {"id": f"abcdefgh{n}", "type": "function", "function": {"name": n, "arguments": _ARGUMENTS}} for n in "ab"
]
_RESULTS = [{"role": "tool", "content": "12", "tool_call_id": c["id"], "name": c["id"][-1]} for c in _CALLS]
_SYSTEM = {"role": "system", "content": "Be kind. "}
_USER = {"role": "user", "content": ' Vie\u0323\u0302t "Nam"?\r\n'}
_REPLY = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
_PARTS = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
CONVERSATIONS = [
    {"bos_token": "<s>", "eos_token": "</s>"} | each
    for each in (
        {"messages": [_USER]},
        {"messages": [_SYSTEM, _USER], "enable_thinking": True},
        {"messages": [_USER, _REPLY, _USER], "enable_thinking": False},
        {
            "messages": [_USER, _REPLY | {"content": "No.", "reasoning_content": "So."}],
            "add_generation_prompt": False,
        },
        {"messages": [_PARTS]},
        {"messages": [_SYSTEM, _USER], "tools": _TOOLS},
        {
            "messages": [_USER, _REPLY | {"content": "", "tool_calls": _CALLS[:1]}, _RESULTS[0]],
            "tools": _TOOLS,
        },
        {"messages": [_USER, _REPLY | {"tool_calls": _CALLS}, *_RESULTS, _REPLY, _USER], "tools": _TOOLS},
    )
]


def rendered(template, variables, date=DATE):
    """What transformers renders on a date, or None if the template refuses."""
    given = {"tools": None, "documents": None, "add_generation_prompt": True} | variables
    compiled = _compile_jinja_template(template)
    try:
        return compiled.render(given, strftime_now=datetime.fromisoformat(date).strftime)
    except Exception:
        return None


def public_templates():
    """The templates of released models that TRL ships, by name. Its wheel is unpacked once, and never imported."""
    folder = Path(__file__).parents[2] / "build/trl-1.16.0"
    if not folder.exists():
        install = ["install", "-q", "--no-deps", "--no-compile", "--target", folder, "trl==1.16.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    paths = sorted(folder.glob("trl/chat_templates/*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths if not path.stem.endswith("_training")}
