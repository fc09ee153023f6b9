"""Hugging Face's config.json as a native config, without importing transformers."""

from tracer.config.huggingface.hub import download_config
from tracer.config.huggingface.importer import import_file, translate

__all__ = ["download_config", "import_file", "translate"]
