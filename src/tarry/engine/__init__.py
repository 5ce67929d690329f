"""The generation engine. It works on token ids: text, reasoning and tool calls are the layer above it."""
