"""The architecture as a figure: `parts` says what to draw, `layout` where, and `svg` writes it."""
