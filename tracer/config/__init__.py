"""What a model is: the schema, files, presets and Hugging Face families."""
