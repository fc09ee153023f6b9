"""Say why a statement that the model needs couldn't run."""

import sys
from pathlib import Path

from tracer.user_models.failure import Crash, describe
from tracer.user_models.loading.guard import Stopped
from tracer.user_models.loading.missing import Unavailable
from tracer.user_models.loading.source_files import is_installed
from tracer.user_models.loading.statements import Definition, Import, Statement


def why_missing(name: str, statement: Statement, error: BaseException) -> str:
    """Return the message for a model that uses a name which this statement failed to set."""
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, SyntaxError):
        return not_python(error, statement.file)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{statement.location}: the model needs {_absent_module(error.name)}"
    if isinstance(statement.node, Definition | Import):
        return str(Crash("loading the file", error))
    return f"{statement.location}: the model needs {name}, but this line {how_it_failed(error)}"


def _absent_module(name: str) -> str:
    """Tell a library that isn't installed from one of another version, and from a lost file."""
    package, _, module = name.rpartition(".")
    if package not in sys.modules:
        return f"{name.partition('.')[0]}, which is not installed, nor in its project"
    folder = next(iter(getattr(sys.modules[package], "__path__", ())), None)
    if folder is None:
        return f"{name}, but {package} is one file here, and not a package"
    if not is_installed(folder):
        return f"{Path(folder).name}/{module}.py, which doesn't exist"
    library = name.partition(".")[0]
    return f"{name}, which this version of {library} lacks; install one that has it"


def how_it_failed(error: BaseException) -> str:
    if isinstance(error, Unavailable):
        return f"can't run ({error})"
    return str(error) if isinstance(error, Stopped) else f"raised {describe(error)}"


def not_python(error: SyntaxError, file: object) -> str:
    return f"{error.filename or file}:{error.lineno or 1}: this is not valid Python: {error.msg}"
