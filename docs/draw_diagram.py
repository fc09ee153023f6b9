"""Write the README's diagram: python docs/draw_diagram.py"""

from pathlib import Path

from tracer import trace

FILE = Path(__file__).with_name("diagram.svg")


def draw() -> str:
    return trace("classroom", source="snow melts", target="la neige fond").render("svg")


if __name__ == "__main__":
    FILE.write_text(draw(), encoding="utf-8", newline="\n")
