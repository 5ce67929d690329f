"""Translates JSON schemas into llguidance's Lark grammars."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any
from urllib.parse import unquote

from tarry import limits
from tarry.errors import TarryError

Schema = Mapping[str, Any]

# With free white space, a small model can write it until it runs out of tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_STYLE |= {"json_allow_general_unicode_escapes": True}
ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$schema",
    "$defs",
    "definitions",
    "$comment",
}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
MOST_UNORDERED = 64  # llguidance keeps the keys that were written in the bits of one integer.
OTHER_KEY = r'/"[^"\\\x00-\x1f]{1,200}"/'


def prepared(schema: Schema, is_strict: bool) -> dict[str, Any]:
    """A copy that llguidance takes. Unless it is strict, patterns that cannot be enforced are left out."""
    if limits.nests_too_deeply(dict(schema)):
        raise TarryError(f"the JSON schema is refused, since {limits.TOO_DEEP}")
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TarryError(f"the JSON schema is not JSON ({error}); fix it") from None
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise TarryError(f"the JSON schema has over {limits.SCHEMA_CHARACTERS:,} characters; shorten it")

    def prepare(node: dict[str, Any]) -> None:
        # A format that a validator does not know is only an annotation.
        for keyword in ("format",) if is_strict else ("format", "pattern"):
            if isinstance(node.get(keyword), str) and not _can_enforce(keyword, node[keyword]):
                del node[keyword]
        if isinstance(node.get("discriminator"), dict) and isinstance(node.get("oneOf"), list):
            tag = {
                "required": [node.pop("discriminator").get("propertyName")]
            }  # With its tag, one branch at most fits.
            node["anyOf"] = [{"allOf": [branch, tag]} for branch in node.pop("oneOf")]

    _for_each_schema(copy := json.loads(text), prepare)
    return copy


def json_rule(schema: Schema, is_strict: bool) -> str:
    """Any value of the schema, with an object's properties in the schema's order."""
    options = JSON_STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class ArgumentRules:
    """The rules for a tool's arguments, which may come in any order and must be declared.

    A model writes them in its own order, and in the schema's it could not go back for one that it had passed. So
    objects get rules of their own here, and llguidance translates the values within them.
    """

    def __init__(self, name: str, parameters: Schema, is_strict: bool) -> None:
        self.rules: list[str] = []
        self._name, self._is_strict, self._root = name, is_strict, prepared(parameters, is_strict)
        self._references: dict[str, str] = {}
        declares_none = not self._root.keys() - ANNOTATIONS - OBJECT_KEYWORDS
        defaults = {"properties": {}, "additionalProperties": False} if declares_none else {}
        self.start = self._value({"type": "object", **defaults, **self._root})

    def _value(self, schema: Any) -> str:
        """Returns the name of a rule."""
        index = len(self.rules)
        self.rules.append("")
        name = f"{self._name}_{index}"
        self.rules[index] = f"{name}: {self._expansion(name, {} if schema is True else schema)}"
        return name

    def _expansion(self, name: str, schema: Any) -> str:
        if not isinstance(schema, dict):
            return json_rule({"allOf": [schema]}, self._is_strict)
        keywords = schema.keys() - ANNOTATIONS
        if keywords - {"type"} == {"$ref"} and (target := self._target(reference := schema["$ref"])) is not None:
            if reference not in self._references:
                self._references[reference] = alias = f"{name}_target"
                self.rules.append(f"{alias}: {self._value(target)}")
            return self._references[reference]
        if keywords in ({"anyOf"}, {"allOf"}) and isinstance(branches := schema[min(keywords)], list):
            if keywords == {"anyOf"} and branches:
                return " | ".join(map(self._value, branches))
            if merged := self._merged(branches):
                return self._value(merged)
        if schema.get("type") == "array" and keywords == {"type", "items"} and isinstance(schema["items"], dict):
            item = self._value(schema["items"])
            return f'"[" ({item} (", " {item})*)? "]"'
        if schema.get("type") == "object" and keywords <= OBJECT_KEYWORDS and (rule := self._object(name, schema)):
            return rule
        return json_rule(self._standalone(schema), self._is_strict)

    def _object(self, name: str, schema: Schema) -> str | None:
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(declared, dict) or not isinstance(required, list) or {*map(type, required)} - {str}:
            return None
        others = schema.get("additionalProperties", not declared)  # An object without properties is a free dictionary.
        properties = {key: x for key, x in (dict.fromkeys(required, True) | declared).items() if x is not False}
        if len(properties) > MOST_UNORDERED or not (properties or others is False):
            return None
        keys = [json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False) for key in properties]
        members = [f'{key} ": " {self._value(value)}' for key, value in zip(keys, properties.values(), strict=True)]
        steps = [f"{member} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
        if others is not False:
            self.rules.append(f"{name.upper()}_KEY: {OTHER_KEY} & ~({' | '.join(keys)})")
            steps.append(f'{name.upper()}_KEY ": " {self._value(others)} {name}_rest::_')
        if not steps:
            return '"{" "}"'
        has_required = [f"bit_set({bit})" for bit, key in enumerate(properties) if key in required]
        end = '"}"' + (f" %if {reduce('and({}, {})'.format, has_required)}" if has_required else "")
        # A comma has no step of its own, so that none is written when no key is left.
        self.rules.append(f"{name}_rest::_ : " + " | ".join([end, *(f'", " {step}' for step in steps)]))
        self.rules.append(f"{name}_first::_ : " + " | ".join([end, *steps]))
        return f'"{{" {name}_first::0x0'

    def _merged(self, branches: list[Any]) -> dict[str, Any] | None:
        """One schema for an `allOf` whose other branches only require keys."""
        first, *others = branches or [None]
        if isinstance(first, dict) and "$ref" in first and others:
            first = self._target(first["$ref"])
        if not isinstance(first, dict) or not all(isinstance(x, dict) and x.keys() == {"required"} for x in others):
            return None
        lists = [each.get("required", []) for each in (first, *others)]
        if not all(isinstance(each, list) for each in lists):
            return None
        return first | ({"required": [key for each in lists for key in each]} if others else {})

    def _target(self, reference: Any) -> Any:
        node: Any = self._root if isinstance(reference, str) and re.match("#(/|$)", reference) else None
        for step in unquote(str(reference)).split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _standalone(self, schema: Schema) -> Schema:
        """The schema, with the whole that its references point into."""
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        whole = json.dumps({**schema, "$defs": {"root": self._root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _for_each_schema(node: Any, function: Callable[[dict[str, Any]], None]) -> None:
    if isinstance(node, list):
        for item in node:
            _for_each_schema(item, function)
    elif isinstance(node, dict):
        for keyword, value in node.items():
            is_by_name = keyword in ("properties", "patternProperties", "$defs", "definitions")
            if keyword not in ("const", "enum", "default", "examples", "discriminator"):
                _for_each_schema(list(value.values()) if is_by_name and isinstance(value, dict) else value, function)
        function(node)


@lru_cache(maxsize=1024)
def _can_enforce(keyword: str, value: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {json.dumps({'type': 'string', keyword: value})}")
