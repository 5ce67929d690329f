"""An HTTP server for the generation engine, in OpenAI's protocol. It needs the `serve` extra."""
