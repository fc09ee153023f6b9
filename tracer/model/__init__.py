"""The Transformer. Start reading at transformer.py."""
