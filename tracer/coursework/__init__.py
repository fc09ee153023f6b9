"""Checking answers and code, setting exercises and marking a class."""
