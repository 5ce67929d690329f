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
from tarry.checkpoint.tokenizer import CHAT_TEMPLATE, GENERATION_CONFIG, TOOL_TEMPLATE, Tokenizer
from tarry.errors import TarryError, first_line
from tarry.files import json_bytes

Message = Mapping[str, Any]

PLAIN_TEMPLATE = (  # It needs no tokens but the BOS and the EOS, so any model can learn it.
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Unicode reserves these code points for a program's own use, so no text has them.
PLACEHOLDER, GENERATION_START, GENERATION_END = "\ufdd0", "\ufdd1", "\ufdd2"

_steps = ContextVar[Iterator[int]]("template_steps")  # Jinja's sandbox does not limit a template's time.


def chat_prompt(tokenizer: Tokenizer, message: str, system: str | None) -> str:
    """The conversation up to the start of the model's answer."""
    return render(tokenizer, single_turn(message, system), add_generation_prompt=True)


def single_turn(message: str, system: str | None) -> list[dict[str, Any]]:
    turns = (("system", system), ("user", message))
    return [{"role": role, "content": text} for role, text in turns if text is not None]


def check_variables(variables: Iterable[str], *reserved: str) -> None:
    """Refuses the names that are arguments of `render`, or that the caller sets itself."""
    if taken := {"messages", "tokenizer", "marks_generation", *reserved}.intersection(variables):
        raise TarryError(f"chat_template_kwargs cannot set {min(taken)}; leave it out")


def render(tokenizer: Tokenizer, messages: Sequence[Message], marks_generation: bool = False, **variables: Any) -> str:
    """`variables` are the template's, such as `tools`. `marks_generation` brackets any `{% generation %}` blocks."""
    source = template_source(tokenizer, has_tools=variables.get("tools") is not None)
    defaults = {"add_generation_prompt": False, "tools": None, "documents": None, **tokenizer.special_tokens}
    try:
        _steps.set(count())
        return _compile(source, marks_generation).render({**defaults, **variables, "messages": messages})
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
def _compile(source: str, marks_generation: bool) -> Any:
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

    def generation(text: str) -> str:
        return GENERATION_START + text + GENERATION_END if marks_generation else text

    environment = Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
    )
    environment.filters |= {"tojson": to_json, "generation": generation, "counted": partial(map, step)}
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


def with_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    """Returns the tokenizer with another template. The token that ends an answer in it becomes a stop token."""
    files = {name: content for name, content in tokenizer.files.items() if name != TOOL_TEMPLATE}
    changed = Tokenizer(files | {CHAT_TEMPLATE: source.encode()})
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}]
    ending = changed.encode(render(changed, messages).rpartition(PLACEHOLDER)[2].strip(), start=False)[:1]
    if not ending or changed.token_bytes(ending[0]):
        raise TarryError(
            "this chat template ends an answer with no special token of this model, so its answers would never stop; "
            "end them with {{ eos_token }}, or set chat_template to plain"
        )
    generation_config = changed.generation_config | {"eos_token_id": sorted({*changed.stop_ids, *ending})}
    return Tokenizer(changed.files | {GENERATION_CONFIG: json_bytes(generation_config)})
