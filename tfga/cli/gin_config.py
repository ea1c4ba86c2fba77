"""Parsing gin files and bindings, and checking their macros and scopes."""

import contextlib
import difflib
import io
import pathlib
import re
import sys
import tokenize
from collections.abc import Iterator, Sequence

import gin

from tfga.cli.gin_errors import translate_config_errors
from tfga.cli.gin_record import RECORD_PREFIX, parse_bindings
from tfga.compat.private_api import get_private_attribute
from tfga.errors import InputError
from tfga.tasks.io.text import read_lines

_PACKAGE_DIRECTORY = pathlib.Path(__file__).parent.parent
# `configs/` is inside the package once installed, and beside it in a checkout.
_CONFIG_ROOT = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent
)
_BUNDLED_CONFIG_DIRECTORY = _CONFIG_ROOT / "configs"


def parse_config(
    files: Sequence[str], bindings: Sequence[str], search_paths: Sequence[str]
) -> None:
    """Parses `files`, then `bindings`. A later value overrides an earlier one."""
    search_directories = [
        pathlib.Path(entry) for paths in search_paths for entry in paths.split(",") if entry
    ]
    sources = [binding.strip() for binding in bindings]
    include_stack: list[pathlib.Path] = []

    def find_file(name: str) -> pathlib.Path:
        including_directory = [path.parent for path in include_stack[-1:]]
        bundled = _CONFIG_ROOT, _BUNDLED_CONFIG_DIRECTORY
        for directory in (*search_directories, pathlib.Path(), *including_directory, *bundled):
            path = directory / pathlib.Path(name).expanduser()
            if path.is_file() and path.resolve() not in include_stack:
                return path
        bundled_names = ", ".join(
            f"configs/{path.name}" for path in sorted(_BUNDLED_CONFIG_DIRECTORY.glob("*.gin"))
        )
        raise InputError(
            f"Cannot find the gin file {name}, or it includes itself. tfga ships {bundled_names}."
        )

    @contextlib.contextmanager
    def open_file(name: str) -> Iterator[io.StringIO]:
        path = find_file(name)
        stream = io.StringIO(text := "".join(read_lines(str(path))))
        if text.startswith(RECORD_PREFIX):
            # Mark its names as used: a binding may have overridden their last reference.
            text += "".join(f" %{name} @{name}" for name in parse_bindings(text))
        sources.append(text)
        stream.name = str(path)
        include_stack.append(path.resolve())
        yield stream
        include_stack.pop()

    sys.path.insert(0, "")  # For `import` of the user's modules.
    # Replace gin's readers, which take precedence but have no search path and unclear errors.
    get_private_attribute(gin.config, "_FILE_READERS")[:] = [(open_file, lambda _: True)]
    with translate_config_errors():
        for name in files:
            gin.parse_config_file(name)
        for binding in bindings:
            try:
                gin.parse_config(binding.strip())
            except (SyntaxError, tokenize.TokenError) as error:
                raise InputError(
                    f"Syntax error in the binding {binding!r}. Write NAME=VALUE, with quotes "
                    "around text, as in --gin_bindings=\"TEXT_FILE='a.txt'\"."
                ) from error
        code = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", "", "\n".join(sources))
        _check_macros(code)
        _check_scopes(code)
        gin.finalize()


def _check_macros(text: str) -> None:
    """Rejects unused and undefined macros. gin silently accepts a misspelt name as a new macro."""
    used = set(re.findall(r"%([\w./]+)", text))
    defined = set(re.findall(r"^([A-Za-z_]\w*)\s*=", text, re.MULTILINE))
    if unused := defined - used:
        name = min(unused)
        close_matches = difflib.get_close_matches(name.upper(), used, n=1)
        hint = (
            f"Did you mean {close_matches[0]}?"
            if close_matches
            else f"The macros are {', '.join(sorted(used))}."
        )
        raise InputError(f"Nothing uses the macro {name}. {hint}")
    if required := re.findall(r"^(\w+) = %gin.REQUIRED", gin.config_str(), re.MULTILINE):
        name = min(required)
        raise InputError(f"This config needs {name}, as in --gin_bindings=\"{name}='...'\".")
    for name in sorted(used - defined):
        if f"%{name}" in gin.config_str():
            try:
                gin.query_parameter(name if "." in name else f"%{name}")
            except ValueError:
                raise InputError(f"The macro %{name} is used but never set.") from None


def _check_scopes(text: str) -> None:
    """Rejects unreferenced scopes, except those that an imported user module may open."""
    used = {scope for path in re.findall(r"@([\w/]+)/", text) for scope in path.split("/")}
    bound = re.findall(r"^([\w/]+)/\w+(?:\.[\w.]+\s*=|[\w.]*:)", text, re.MULTILINE)
    imports_user_modules = re.search(r"^(import|from) (?!tfga\b)", text, re.MULTILINE)
    for scope in sorted({scope for path in bound for scope in path.split("/")} - used):
        if close_matches := difflib.get_close_matches(scope.lower(), used, n=1, cutoff=0.85):
            raise InputError(f"Nothing uses the scope {scope}. Did you mean {close_matches[0]}?")
        if not imports_user_modules:
            raise InputError(f"Nothing uses the scope {scope}. Refer to it as in @{scope}/name().")
