"""Translates JSON schemas into llguidance's Lark grammars."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any
from urllib.parse import unquote

from tarry import limits
from tarry.errors import TarryError

Schema = Mapping[str, Any]

# With free white space, a small model can write it until it runs out of tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_STYLE |= {"json_allow_general_unicode_escapes": True}
OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
COMBINATORS = {"allOf", "anyOf", "oneOf"}
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # Each holds schemas under names of the user's.
# These constrain a value. Any other key of a schema is an annotation.
KEYWORDS = {
    *(OBJECT_KEYWORDS | ARRAY_KEYWORDS | BOUNDS | COMBINATORS),
    *("type", "const", "enum", "$ref", "not", "if", "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("prefixItems", "additionalItems", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
UNENFORCED = ("uniqueItems", "propertyNames")
LARGEST_BOUND = 2**53  # A wider one only stands for a type's range.
MOST_UNORDERED = 64  # llguidance keeps the keys that were written in the bits of one integer.
OTHER_KEY = r'/"[^"\\\x00-\x1f]{1,200}"/'


def prepared(schema: Schema, is_strict: bool) -> dict[str, Any]:
    """A copy that llguidance takes. Unless it is strict, what cannot be enforced is left out."""
    if limits.nests_too_deeply(dict(schema)):
        raise TarryError(f"the JSON schema is refused, since {limits.TOO_DEEP}")
    try:
        text = json.dumps(schema)
    except (TypeError, ValueError) as error:
        raise TarryError(f"the JSON schema is not JSON ({error}); fix it") from None
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise TarryError(f"the JSON schema has over {limits.SCHEMA_CHARACTERS:,} characters; shorten it")

    def is_left_out(keyword: str, value: Any) -> bool:
        if keyword in ("format", "pattern") and isinstance(value, str):  # An unknown format is only an annotation.
            return not (is_strict and keyword == "pattern") and not _can_enforce(keyword, value)
        if keyword in BOUNDS and isinstance(value, int | float):
            return not abs(value) < LARGEST_BOUND
        is_unset = value is None and keyword != "const"
        return is_unset or keyword in ("default", "example", "examples") or (keyword in UNENFORCED and not is_strict)

    root = json.loads(text)
    for node in _schemas_in(root):
        for keyword in [keyword for keyword, value in node.items() if is_left_out(keyword, value)]:
            del node[keyword]
        if node.pop("nullable", None) is True and isinstance(node.get("type"), str):  # OpenAPI's way to allow null
            node["type"] = [node["type"], "null"]
        if isinstance(node.get("discriminator"), dict) and isinstance(node.get("oneOf"), list):
            node["anyOf"], tag = node.pop("oneOf"), node.pop("discriminator").get("propertyName")
            for branch in (_resolved(root, branch) for branch in node["anyOf"]):  # With its tag, one at most fits.
                if isinstance(branch, dict) and isinstance(required := branch.get("required") or [], list):
                    branch["required"] = required + [tag] * (tag not in required)
    return root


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
        self._name, self._is_strict = name, is_strict
        self._root = root = {"type": "object", **prepared(parameters, is_strict)}
        if root.keys() & KEYWORDS <= {"type", *OBJECT_KEYWORDS}:  # Without properties, the tool takes no arguments.
            root.setdefault("additionalProperties", False)
        _close_objects(root)
        self._names: dict[int, str] = {}  # by the id of a schema, which `_queue` keeps alive
        self._queue: list[Any] = []
        self.start = self._rule_for(root)
        for schema in self._queue:  # It grows as the rules name others.
            name = self._names[id(schema)]
            self.rules.append(f"{name}: {self._expansion(name, schema)}")

    def _rule_for(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._name}_{len(self._queue)}"
            self._queue.append(schema)
        return self._names[id(schema)]

    def _expansion(self, name: str, schema: Any) -> str:
        if not isinstance(schema, dict):
            return json_rule({"allOf": [schema]}, self._is_strict)
        keywords, kind = schema.keys() & KEYWORDS - {"type"}, schema.get("type", "object" * ("properties" in schema))
        if keywords == {"$ref"} and (target := _resolved(self._root, schema)) is not None:
            return self._rule_for(target)
        if len(keywords) == 1 and keywords <= COMBINATORS and isinstance(branches := schema[min(keywords)], list):
            is_union = keywords == {"anyOf"} or (keywords == {"oneOf"} and not self._is_strict)
            if len(branches) == 1 or (branches and is_union):
                typed = {"type": kind} if kind else {}
                return " | ".join(self._rule_for(typed | x if typed and isinstance(x, dict) else x) for x in branches)
        if isinstance(kind, list) and kind and keywords & {"properties", "items"}:
            return " | ".join(self._rule_for({"type": x} if x == "null" else schema | {"type": x}) for x in kind)
        if kind == "array" and keywords <= ARRAY_KEYWORDS and (rule := self._array(schema)):
            return rule
        if kind == "object" and keywords <= OBJECT_KEYWORDS and (rule := self._object(name, schema)):
            return rule
        return json_rule(self._standalone(schema), self._is_strict)

    def _array(self, schema: Schema) -> str | None:
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        has_counts = isinstance(fewest, int) and (most is None or (isinstance(most, int) and most >= max(2, fewest)))
        if not isinstance(schema.get("items"), dict) or not (has_counts or (most == 1 and fewest in (0, 1))):
            return None
        item = self._rule_for(schema["items"])
        others = "" if most == 1 else f'(", " {item}){{{max(0, fewest - 1)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {others}){"?" * (fewest <= 0)} "]"'

    def _object(self, name: str, schema: Schema) -> str | None:
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(declared, dict) or not isinstance(required, list) or {*map(type, required)} - {str}:
            return None
        others = schema.get("additionalProperties", True)
        properties = {key: x for key, x in (dict.fromkeys(required, True) | declared).items() if x is not False}
        if len(properties) > MOST_UNORDERED or (not properties and others is True):
            return None
        keys = [json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False) for key in properties]
        members = [f'{key} ": " {self._rule_for(value)}' for key, value in zip(keys, properties.values(), strict=True)]
        steps = [f"{member} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
        if others is not False:
            self.rules.append(f"{name.upper()}_KEY: {OTHER_KEY}" + f" & ~({' | '.join(keys)})" * bool(keys))
            steps.append(f'{name.upper()}_KEY ": " {self._rule_for(others)} {name}_rest::_')
        if not steps:
            return '"{" "}"'
        has_required = [f"bit_set({bit})" for bit, key in enumerate(properties) if key in required]
        end = '"}"' + (f" %if {reduce('and({}, {})'.format, has_required)}" if has_required else "")
        # A comma has no step of its own, so that none is written when no key is left.
        self.rules.append(f"{name}_rest::_ : " + " | ".join([end, *(f'", " {step}' for step in steps)]))
        self.rules.append(f"{name}_first::_ : " + " | ".join([end, *steps]))
        return f'"{{" {name}_first::0x0'

    def _standalone(self, schema: Schema) -> Schema:
        """The schema, with the whole that its references point into."""
        if '"$ref": "#' not in json.dumps(schema):
            return schema
        whole = json.dumps({**schema, "$defs": {"root": self._root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _close_objects(root: dict[str, Any]) -> None:
    """An object that declares properties takes no others, unless a part of its schema may declare more."""
    branches = [
        x for node in _schemas_in(root) if isinstance(parts := node.get("allOf"), list) and parts[1:] for x in parts
    ]
    partial = {id(_resolved(root, branch)) for branch in branches}
    for node in _schemas_in(root):
        if node.get("properties") and id(node) not in partial and not node.keys() & {*COMBINATORS, "$ref"}:
            node.setdefault("additionalProperties", False)


def _resolved(root: Schema, schema: Any) -> Any:
    """The schema that this one refers to, or itself. It is None if there is no such schema here."""
    if not isinstance(schema, dict) or "$ref" not in schema:
        return schema
    node: Any = root if re.match("#(/|$)", str(schema["$ref"])) else None
    for step in unquote(str(schema["$ref"])).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def _schemas_in(node: Any) -> Iterator[dict[str, Any]]:
    """Each comes before those within it, so the caller may change it."""
    if isinstance(node, list):
        for item in node:
            yield from _schemas_in(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in list(node.items()):
            if keyword not in ("const", "enum", "discriminator"):
                yield from _schemas_in(
                    list(value.values()) if keyword in BY_NAME and isinstance(value, dict) else value
                )


@lru_cache(maxsize=1024)
def _can_enforce(keyword: str, value: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {json.dumps({'type': 'string', keyword: value})}")
