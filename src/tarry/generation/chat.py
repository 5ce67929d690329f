"""Renders a message with a model's chat template."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError, first_line


def chat_prompt(tokenizer: Tokenizer, message: str, system: str | None) -> str:
    """The conversation up to the start of the model's answer. The template runs in Jinja's sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: str) -> NoReturn:
        raise TemplateError(reason)

    def to_json(value: Any, **options: Any) -> str:  # Jinja's own filter would escape for HTML.
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    specials = {
        role: tokenizer.special_token(role) or "" for role in ("bos_token", "eos_token", "pad_token", "unk_token")
    }
    messages = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", message)) if text is not None
    ]
    try:
        template = environment.from_string(_template(tokenizer))
        return template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None, **specials)
    except TemplateError as error:
        raise TarryError(f"the model's chat template failed ({first_line(error)}); give a plain prompt") from error


def _template(tokenizer: Tokenizer) -> str:
    source = tokenizer.files.get("chat_template.jinja", b"").decode() or tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        raise TarryError("this model has no chat template; leave chat out, or use an instruct model")
    # These tags only mark the answer for training; `with` is a block that does nothing.
    return re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
