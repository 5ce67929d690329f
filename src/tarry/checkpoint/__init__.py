"""Models on disk: our format, and Hugging Face checkpoints."""
