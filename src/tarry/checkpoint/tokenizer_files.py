"""The names of a tokenizer's files."""

GENERATION_CONFIG = "generation_config.json"
CHAT_TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
)
