"""Runs of a model, recorded as trees of shapes."""
