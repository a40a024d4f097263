"""Record what apply_chat_template renders.

Usage: python tools/reference/tokenizer_chats.py, after tokenizer_cases.py, with each version
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers
from recording import MAJOR, ROOT

FIXTURES = ROOT / "crates/store/tests/fixtures/tokenizers"

TURNS = """\
{{ bos_token }}
{% for message in messages %}
    {% if (message.role == 'user') != (loop.index0 % 2 == 0) %}
        {{ raise_exception('Roles must alternate') }}
    {% endif %}
    {# a comment #}
<{{ message['role'] | upper }}>
    {% if message.content is string %}
{{ message.content + eos_token }}
    {% else %}
        {% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}.
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}<ASSISTANT>{% endif %}
"""
TRIMMING = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]

# Each is rendered with TOOLS and one message.
SNIPPETS = [
    "{{ tools | tojson }}",
    "{{ tools | tojson(indent=2) }}",
    "{{ tools | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "{{ tools[0].function.name }} {{ tools[0].function.required }} {{ tools[0].function.empty }}",
    "{{ messages }} {{ none }} {{ true }} {{ 7 / 2 }} {{ 7 // 2 }} {{ -7 % 3 }} {{ (1, 'a') }}",
    "{{ documents is none }} {{ pad_token is defined }} {{ additional_special_tokens }}",
    "{{ none is iterable }} {{ 'a' is iterable }} {{ 1 is iterable }} {{ nothing is iterable }}",
    "{{ 'a' is sequence }} {{ {} is sequence }} {{ [] is mapping }} {{ none is sequence }}",
    "{{ true is number }} {{ nothing | length }} {{ nothing | default('d') }} {{ 'a' ~ none }}",
    "{{ ' a b '.strip() }}|{{ 'xax'.lstrip('x') }}|{{ 'a,b,c'.split(',')[-1] }}|{{ 'aB'.title() }}",
    "{{ 'a b  c'.split() }} {{ 'a,b,c'.split(',', 1) }} {{ 'ab'.startswith(('x', 'a')) }}",
    "{{ 'a,b,c'.rsplit(',', 1) }} {{ 'a b c'.rsplit() }} {{ ' a b  c '.rsplit(none, 1) }}",
    "{{ 'a=b=c'.partition('=') }} {{ 'a=b=c'.rpartition('=') }} {{ 'a'.rpartition('=') }}",
    "{{ 'abc'.removeprefix('a') }} {{ 'abc'.removesuffix('c') }} {{ 'éab'.index('b') }}",
    "{{ 'éab'.find('b') }} {{ 'ébb'.rfind('b') }} {{ 'a'.find('z') }} {{ 'éab'[1:] }}",
    "{{ 'aaa'.replace('a', 'b', 2) }} {{ '-'.join(['a', 'b']) }} {{ '{} {}'.format(1, 'x') }}",
    "{{ '%s=%d' | format('a', 1) }} {{ 'a\\nb' | indent(2) }} {{ 'ab' | capitalize }}",
    "{% for k, v in messages[0].items() %}{{ k }}={{ v }};{% endfor %}{{ messages[0].get('x') }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | join('+') }}",
    "{% set ns = namespace(n=0) %}{% for i in range(9)[::-1] %}{% if i == 7 %}{% continue %}"
    "{% elif i == 4 %}{% break %}{% endif %}{% set ns.n = ns.n + i %}{% endfor %}{{ ns.n }}",
    "{% macro depth(x) %}{{ depth(x[0]) ~ '.' if x else '' }}{% endmacro %}{{ depth([[[[]]]]) }}",
    "a\r\n  {% generation %}\r\nb {%- endgeneration -%} c generation\n",
    "{{ strftime_now('%d %b %Y') | length }} {{ strftime_now('%Y-%m-%d') > '2025' }}",
    "{{ '<b>&\"' }} {{ '<b>' | safe ~ '<' }}",
    "{{ nothing.at_all }}",
    "{{ 'a' + 1 }}",
    "{{ 'a'.index('z') }}",
    "{{ 'a'.partition('') }}",
    "{% set list = [] %}{{ list.append(1) }}",
    "{% if %}",
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "météo <🙂> '\"\n\x01\x7f",
            "required": ["b", "a"],
            "empty": [{}, []],
            "numbers": [1, -2.5, 1.0, 1e-5, 1e-4, 1e15, 1e16, 1.5e300, True, None],
        },
    }
]


def said(*contents: Any) -> list[dict[str, Any]]:
    roles = ["user", "assistant"]
    return [{"role": roles[at % 2], "content": content} for at, content in enumerate(contents)]


def cases() -> list[dict[str, Any]]:
    def case(template: Any, messages: Any = None, **options: Any) -> dict[str, Any]:
        return {"template": template, "messages": messages or said("Hi"), "options": options}

    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}, {"type": "image"}]
    reopen = {"continue_final_message": True}
    thought = {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": None}
    files = {"jinja": "plain", "tool_use": "tools"}
    return [
        # 4.51.3 neither writes nor reads that folder.
        *([case(None) | files, case(None, tools=TOOLS) | files] if MAJOR == 5 else []),
        case("{{ messages }} {{ image_token }}", [thought]),
        case(
            "{{ messages[0].content }} {{ messages[0].content | length }} So", said("So"), **reopen
        ),
        case(TURNS, said("Hi {{ 1 }}", "Hello", "Bye")),
        case(TURNS, add_generation_prompt=True),
        case(TURNS, said("Hi", "Hello")[::-1]),
        *(case(TURNS, said("Hi", text), **reopen) for text in ["Hi", "So ", " So ", "", parts]),
        case(TURNS, add_generation_prompt=True, **reopen),
        case(TRIMMING, said("Hi", "So "), **reopen),
        case("nothing", **reopen),
        case(NAMED),
        case(NAMED, tools=TOOLS),
        case(NAMED[:1], tools=TOOLS),
        case(NAMED[1:]),
        case(NAMED, tools=TOOLS) | {"jinja": "the file wins\n"},
        case("{{ tools is none }} {{ mood }} {{ bos_token }}", mood="calm", bos_token="[B]"),
        *(case(snippet, tools=TOOLS) for snippet in SNIPPETS),
    ]


def render(case: dict[str, Any]) -> str | None:
    """The prompt, or None where transformers raises."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = {"model_type": "llama", "transformers_version": transformers.__version__}
        shutil.copy(FIXTURES / "llama.json", folder / "tokenizer.json")
        (folder / "config.json").write_text(json.dumps(model))
        config = {"chat_template": case["template"], "additional_special_tokens": ["<tool>"]}
        config |= {"image_token": "<image>", "tokenizer_class": "LlamaTokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        if "jinja" in case:
            (folder / "chat_template.jinja").write_text(case["jinja"])
        if "tool_use" in case:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tool_use.jinja").write_text(case["tool_use"])
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    try:
        return str(
            tokenizer.apply_chat_template(case["messages"], tokenize=False, **case["options"])
        )
    except Exception:  # A template can raise anything.
        return None


def main() -> None:
    recorded = [case | {"prompt": render(case)} for case in cases()]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    messages, options = said("Hi", "Hello", "Why?"), {"add_generation_prompt": True}
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    recorded.append({"model": model, "messages": messages, "options": options, "prompt": prompt})
    lines = "".join(json.dumps(case) + "\n" for case in recorded)
    (FIXTURES / f"chats-{MAJOR}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
