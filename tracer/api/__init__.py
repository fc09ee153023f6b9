"""The Python interface: the commands as functions, with results that display themselves."""
