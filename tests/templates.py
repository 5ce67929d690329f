"""Small chat templates, each with the habits of one family's, and a way to make a model write a given text."""

import json
import re

import tarry
from tarry.data.tokenizing import byte_tokenizer

CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
ALTERNATES = (
    "{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('roles must alternate') }}{% endif %}"
)
TAGGED_CALLS = "{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"  # noqa: E501


def turns(body, condition="true"):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}<|im_start|>{{{{ m.role }}}}\n{body}<|im_end|>\n"
        "{% endif %}{% endfor %}"
    )


LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
LATEST_THOUGHT = (
    "{% if m.role == 'assistant' and loop.index0 > ns.last and (loop.last or m.reasoning_content) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
)
NO_THOUGHT = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
TEMPLATES = {
    "plain turns": turns("{{ m.content }}") + CUE,
    "tagged calls": TOOLS + turns("{{ m.content }}" + TAGGED_CALLS) + CUE,
    "keeps only the latest thought": (
        LAST_QUESTION + TOOLS + turns(LATEST_THOUGHT + "{{ m.content }}" + TAGGED_CALLS) + CUE + NO_THOUGHT
    ),
    "opens the thought": (
        turns("{{ m.content.split('</think>')[-1] | trim }}")
        + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    ),
    "knows few roles and no calls": (
        "{% if tools %}{{ tools }} Call within <tool_call> tags.\n{% endif %}"
        + turns(
            "{{ '<think>\n\n</think>\n' if m.role == 'assistant' and enable_thinking is false }}{{ m.content }}",
            "m.role != 'system' or loop.first",
        )
        + CUE
        + "{{ '<think>\n\n</think>\n' if add_generation_prompt and enable_thinking is false }}"
    ),
    "asks for a list of calls": (
        "{% if tools and messages[0].role != 'system' %}Call with <|tool_call|> and a list.{% endif %}"
        "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
        + TOOLS
        + turns("{{ m.content }}")
        + CUE
    ),
    "takes tools in the system message": (
        turns("{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}{% endif %}") + CUE + "{# <|tool_call|> #}"
    ),
    "one untagged call": (
        TOOLS
        + turns(
            "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
            '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
            "{% else %}{{ m.content }}{% endif %}"
        )
        + CUE
    ),
    "alternates, with no system role": (
        "{% for m in messages %}"
        + ALTERNATES
        + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        + CUE
    ),
    "calls have ids, and the system goes last": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]"
        "{{ (tools | tojson) if tools }}{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{{ raise_exception('bad id') if c.id | length != 9 }}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}{% endfor %}<|im_end|>'
        "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}{% endif %}{% endfor %}"
    ),
}


def tokenizer_with(template, eos="<|im_end|>"):
    """It has a token for each byte, and the template's tags as special tokens."""
    backend = byte_tokenizer().backend
    tags = re.findall(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]", template)
    backend.add_special_tokens(list(dict.fromkeys(["<|im_start|>", "<|im_end|>", *tags])))
    config = {"eos_token": eos, "chat_template": template}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return tarry.Tokenizer({name: text.encode() for name, text in files.items()})


def model_with(template, **options):
    shape = {"width": 16, "heads": 2, "kv_heads": 1, "ffn_width": 16, "layers": 1, "context": 4096}
    return tarry.build(tokenizer=tokenizer_with(TEMPLATES.get(template, template), **options), **shape).eval()


def spelled(tokenizer, ids):
    return tokenizer.backend.decode(list(ids), skip_special_tokens=False)


def function(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **parameters}}}


def calling(*cities, **fields):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


CITY = function("weather", properties={"city": {"type": "string"}}, required=["city"])
