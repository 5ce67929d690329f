"""Renders conversations with a model's chat template, as transformers does. Templates run in Jinja's sandbox."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, partial
from itertools import count
from typing import Any, NoReturn

from tarry import limits
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError, first_line

Message = Mapping[str, Any]

PLAIN_TEMPLATE = (  # It needs no tokens but the BOS and the EOS, so any model can learn it.
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
PLACEHOLDER = "\ufdd0"  # Unicode reserves this code point for a program's own use, so no text has it.

_steps = ContextVar[Iterator[int]]("template_steps")  # Jinja's sandbox does not limit a template's time.


def check_variables(variables: Iterable[str], *reserved: str) -> None:
    """Refuses the names that are arguments of `render`, or that the caller sets itself."""
    if taken := {"messages", "tokenizer", *reserved}.intersection(variables):
        raise TarryError(f"chat_template_kwargs cannot set {min(taken)}; leave it out")


def render(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> str:
    """`variables` are the template's, such as `tools`."""
    source = template_source(tokenizer, has_tools=variables.get("tools") is not None)
    defaults = {"add_generation_prompt": False, "tools": None, "documents": None, **tokenizer.special_tokens}
    try:
        _steps.set(count())
        return _compile(source).render({**defaults, **variables, "messages": messages})
    except Exception as error:  # A template is a program, and may raise anything.
        cause = first_line(error)
        raise TarryError(f"the model's chat template failed ({cause}); change the messages or the template") from error


def template_source(tokenizer: Tokenizer, has_tools: bool = False) -> str:
    templates = tokenizer.chat_templates
    if not (source := (has_tools and templates.get("tool_use")) or templates.get("default")):
        raise TarryError(
            "this model has no chat template; use an instruct model, or train one with chat_template set to "
            "plain, a .jinja file or a model that has one"
        )
    return source


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    from jinja2 import TemplateError, nodes
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    def step(value: Any) -> Any:
        if next(_steps.get()) > limits.TEMPLATE_STEPS:
            refuse(f"it did not end within {limits.TEMPLATE_STEPS:,} steps")
        return value

    class Environment(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset({"*", "**"})

        def call(self, /, *arguments: Any, **keywords: Any) -> Any:
            return step(super().call(*arguments, **keywords))

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            sizes = [len(x) if isinstance(x, Sized) else abs(x) for x in (left, right)]
            if sizes[0] * sizes[1] ** (1 if operator == "*" else 4) > limits.RECORD_CHARACTERS:
                refuse(f"the result of its {operator} is too large")
            return super().call_binop(context, operator, left, right)

    class PublicNamespace(Namespace):
        def __init__(self, /, *items: Any, **named: Any) -> None:
            super().__init__()
            for name, value in dict(*items, **named).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                refuse(f"a namespace cannot hold {name!r}")
            super().__setitem__(name, value)

    def to_json(value: Any, *given: Any, **options: Any) -> str:  # Jinja's own filter would escape for HTML.
        options |= dict(zip(("ensure_ascii", "indent", "separators", "sort_keys"), given, strict=False))
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
    )
    environment.filters |= {"tojson": to_json, "generation": str, "counted": partial(map, step)}
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # The class `dict` would give a template the methods that change its caller's messages.
    make_dict: Any = lambda *items, **named: dict(*items, **named)  # noqa: E731
    make_dict.fromkeys = dict.fromkeys
    environment.globals |= {"namespace": PublicNamespace, "dict": make_dict}
    tree = environment.parse(
        GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source)
    )
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno, environment=environment)
    return environment.from_string(tree)
