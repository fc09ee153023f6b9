"""Traces, counts and reports as text, tables and pictures."""
