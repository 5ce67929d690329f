"""The tools of one request, and the patterns by which their calls are recognised in what a model writes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import regex

from tarry import limits
from tarry.conversation.calls import CallFormat, ToolCall
from tarry.conversation.messages import parse_function, parse_tools
from tarry.conversation.template import Template
from tarry.engine.options import Sampling
from tarry.errors import TarryError

# These patterns are read both by Python and by llguidance.
SPACE = r"[ \t\r\n]{0,12}"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put this before a call.
CALL_ID = "[A-Za-z0-9]{9}"
EXAMPLE_ID = re.compile(r"call\d{5}")
# The parts of a format that a model may write in another way than its template does.
VARIABLE_PART = re.compile(r'(, "id": "call\d{5}"|call\d{5}|"name"|"arguments"|"parameters"|\s+|[{}\[\],:])')
AT_START, AT_LINE_START = r"\A\s*", r"(?:\A\s*|\n[ \t]*)"


class Syntax(NamedTuple):
    """A `CallFormat` whose parts are regular expressions."""

    opening: str
    middle: str
    separator: str | None
    closing: str


def _json_call_syntax() -> Syntax:
    """A call as a bare JSON object, or a list of them, which may stand in a code block or have a `type` key."""
    kind = f'"type"{SPACE}:{SPACE}"[a-z_]{{1,16}}"'
    start = rf'\{{{SPACE}(?:{kind}{SPACE},{SPACE})?(?:"function"{SPACE}:{SPACE}\{{{SPACE})?"name"{SPACE}:{SPACE}"'
    middle = f'"{SPACE},{SPACE}(?:{kind}{SPACE},{SPACE})?"(?:arguments|parameters)"{SPACE}:{SPACE}'
    end = rf"{SPACE}(?:,{SPACE}{kind}{SPACE})?\}}(?:{SPACE}\}})?"
    opening = rf"(?:(?:{regex.escape(PYTHON_TAG)}|```(?:json)?){SPACE})?(?:\[{SPACE})?{start}"
    closing = rf"{end}(?:{SPACE}\])?(?:{SPACE}(?:```|</tool_call>))?"
    return Syntax(opening, middle, f"{end}{SPACE}(?:[,;]{SPACE})?{start}", closing)


JSON_CALL = _json_call_syntax()


class CallStart(NamedTuple):
    position: int
    syntax: Syntax | None  # None if the text ends in what may still become a call


class Tools:
    def __init__(self, template: Template, sampling: Sampling) -> None:
        if len(json.dumps(sampling.tools, default=str)) > limits.SCHEMA_CHARACTERS:
            raise TarryError(f"the tools have over {limits.SCHEMA_CHARACTERS:,} characters; give fewer")
        tools = parse_tools(sampling.tools or [])
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        mode, names = _choice(sampling.tool_choice)
        if unknown := [name for name in names or () if name not in functions]:
            raise TarryError(f"tool_choice names {unknown[0]!r}, which is not among the tools; name one of them")
        self.shown = [] if mode == "none" else tools
        self.functions = {} if mode == "none" else {name: functions[name] for name in names or functions}
        self.is_required, self.allows_several = (
            mode in ("required", "named"),
            sampling.parallel_tool_calls and mode != "named",
        )
        self.format = template.call_format

        self._names = "(" + "|".join(map(re.escape, self.functions)) + ")"
        own = _syntax_of(self.format, is_lenient=not self.is_required)
        # A model may leave out the tag. If it was trained on one, only the start of its answer can then be a call.
        knows_tag = self.format.tag and template.tools_place != "text"
        places = {} if self.is_required else {JSON_CALL: AT_START if knows_tag else AT_LINE_START}
        places |= {own: "" if self.format.tag else AT_LINE_START}
        if sampling.json_schema is not None:  # A JSON answer may quote a call.
            places = dict.fromkeys(places, AT_START)
        self.syntaxes = list(places) if self.functions else []
        self._starts = [regex.compile(f"{places[each]}({self._commitment(each)})") for each in self.syntaxes]

    def call_start(self, text: str, since: int) -> CallStart:
        """Where the first call begins, or else where one may yet begin. None does before `since`."""
        matches = [
            (start.search(text, since, partial=True), x) for start, x in zip(self._starts, self.syntaxes, strict=True)
        ]
        if begun := [CallStart(match.start(1), syntax) for match, syntax in matches if match and not match.partial]:
            return min(begun, key=lambda start: start.position)
        return CallStart(min((match.start() for match, _ in matches if match), default=len(text)), None)

    def read(self, text: str, syntax: Syntax) -> list[ToolCall]:
        """Reads text that starts with a call and follows the grammar. As the text grows, the calls only grow."""
        calls, start, before = list[ToolCall](), 0, syntax.opening
        while match := regex.compile(before + self._names + syntax.middle).match(text, start):
            try:
                start = json.JSONDecoder(parse_int=str).raw_decode(text, match.end())[1]
            except (ValueError, RecursionError):
                start = len(text)
            calls.append(ToolCall(match[1], text[match.end() : start]))
            if syntax.separator is None:
                break
            before = syntax.separator
        return calls

    def _commitment(self, syntax: Syntax) -> str:
        """Once a model has written this, it is calling a tool."""
        if self.format.tag and syntax is not JSON_CALL:
            return re.escape(self.format.tag)
        return syntax.opening + self._names + syntax.middle


def _choice(choice: str | Mapping[str, Any]) -> tuple[str, list[str] | None]:
    """The mode, and the tools that may be called if not all may."""
    if isinstance(choice, str):
        return choice, None
    if choice.get("type") != "allowed_tools":
        return "named", [parse_function(choice)["name"]]
    allowed = choice.get("allowed_tools", choice)
    if not isinstance(allowed, Mapping) or allowed.get("mode", "auto") not in ("auto", "required"):
        raise TarryError('allowed_tools is not {"mode": "auto" or "required", "tools": [...]}; write it so')
    names = [tool["function"]["name"] for tool in parse_tools(allowed.get("tools"))]
    if not names and allowed.get("mode") == "required":
        raise TarryError("tool_choice asks for a call, but allows no tool; allow some")
    return allowed.get("mode", "auto") if names else "none", names


def _syntax_of(form: CallFormat, is_lenient: bool) -> Syntax:
    def part(text: str) -> str:
        if EXAMPLE_ID.search(text):  # A model writes an id of its own there, or none.
            return f'(?:, "id": "{CALL_ID}")?' if text.startswith(",") else CALL_ID
        if is_lenient and text.isspace():
            return SPACE
        if is_lenient and text in ('"arguments"', '"parameters"'):
            return '"(?:arguments|parameters)"'
        literal = "".join(r"\n" if char == "\n" else regex.escape(char, literal_spaces=True) for char in text)
        if is_lenient and text == '"name"':
            return f'{SPACE}(?:"type"{SPACE}:{SPACE}"function"{SPACE},{SPACE})?{literal}'
        return SPACE + literal if is_lenient and text in ("}", "]", "{", "[") else literal

    def pattern(text: str) -> str:
        tag = form.tag if form.tag and text.startswith(form.tag) else ""  # Brackets in a tag are not JSON's.
        parts = re.split(r"(\[[A-Z_]+\])", text.removeprefix(tag))
        return regex.escape(tag) + "".join(
            regex.escape(each) if index % 2 else "".join(map(part, filter(None, VARIABLE_PART.split(each))))
            for index, each in enumerate(parts)
        )

    separator = None if form.separator is None else pattern(form.separator)
    return Syntax(pattern(form.opening), pattern(form.middle), separator, pattern(form.closing))
