"""Time the diagram and the page, for a small model and a very deep one."""

from harness import command, compare

DEEP = ("llama-3-8b", "--set", "decoder_layers=126", "--expand", "--detail")

if __name__ == "__main__":
    compare(
        {},
        {
            f"{name}, {format}": command("trace", *model, "--format", format)
            for name, model in (("classroom", ("classroom",)), ("126 layers", DEEP))
            for format in ("svg", "html", "markdown", "latex")
        },
    )
