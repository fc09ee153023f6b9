"""The commands, gathered. Each imports what it needs when it runs, so that start-up stays quick."""

import shlex
import sys
from typing import Annotated

import typer

from tracer import __version__
from tracer.cli.attend import attend
from tracer.cli.check import check
from tracer.cli.counts import cost, params
from tracer.cli.explain import explain
from tracer.cli.grade import grade
from tracer.cli.help import GroupedCommand
from tracer.cli.presets import presets
from tracer.cli.printing import complain
from tracer.cli.quick import QuickGroup
from tracer.cli.quiz import quiz
from tracer.cli.trace import trace
from tracer.errors import InputError
from tracer.options import spelled

WORKED_EXAMPLE = ["trace", "classroom", "--source", "snow melts", "--target", "la neige fond"]
_RENAMED = {"args": "arg", "inputs": "input"}  # the flags of these keywords

app = typer.Typer(
    name="tracer",
    cls=QuickGroup,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (trace, explain, attend, params, cost, check, quiz, grade, presets):
    app.command(cls=GroupedCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tracer {__version__}")
        raise typer.Exit


@app.callback()
def _tracer(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """See how data flows through a Transformer: every shape, parameter count and cost.

    \b
    Try:  tracer trace classroom --source "snow melts" --target "la neige fond"
          tracer explain cross-attention
    """


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    arguments = _understood(arguments)
    try:
        with spelled(_as_flag):
            status = app(arguments, prog_name="tracer", standalone_mode=False)
    except InputError as error:
        complain(str(error))
        return 2
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        if not arguments:
            print(error.format_message())
            return 0
        complain(_with_pointer(error.format_message(), arguments))
        return 2
    return status or 0


def _as_flag(name: str, value: object) -> str:
    """Spell kv_cache=True as --kv-cache, and set={"d_model": 8} as --set d_model=8."""
    flag = _RENAMED.get(name, name).replace("_", "-")
    if value is None or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    if isinstance(value, dict):
        return " ".join(f"--{flag} {key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return f"--{flag} -- {shlex.join(value)}"
    return f"--{flag} {value}"


def _understood(arguments: list[str]) -> list[str]:
    """Take `help`, `version` and a bare `trace` at their word."""
    match arguments:
        case ["help", *command]:
            return [*command[:1], "--help"]
        case ["version"]:
            return ["--version"]
        case ["trace"]:
            example = f"tracer {shlex.join(WORKED_EXAMPLE)}"
            print(
                f"No model is named, so this is the worked example:\n{example}\n", file=sys.stderr
            )
            return WORKED_EXAMPLE
    return arguments


def _with_pointer(message: str, arguments: list[str]) -> str:
    """Add the command that was probably meant to a usage error, or else where to find help."""
    from tracer.cli.guesses import corrected

    commands = typer.main.get_group(app).commands
    if meant := corrected(arguments, commands):
        fault = message.partition(" (Possible")[0].partition(" Did you mean")[0]
        return f"{fault.rstrip('.')}. Try: tracer {shlex.join(meant)}"
    command = f" {arguments[0]}" if arguments[0] in commands else ""
    return f"{message.rstrip('.')}. See tracer{command} --help"
