"""`python -m hvdlib.compat`, which starts a program as `python` itself would."""

import os
import runpy
import sys
from types import ModuleType

from hvdlib.compat._finder import install

_USAGE = """\
usage: python -m hvdlib.compat SCRIPT [ARGUMENT ...]
       python -m hvdlib.compat -m MODULE [ARGUMENT ...]

Runs a Python program with `import horovod` resolved to hvdlib."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
    elif arguments[:1] == ["-m"] and len(arguments) > 1:
        install()
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments and os.path.isfile(arguments[0]):
        # Python has put the working directory first, where it would have put the script's.
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
        install()
        sys.argv = arguments
        _run_script(os.path.abspath(arguments[0]))
    else:
        missing = arguments and not arguments[0].startswith("-")
        print(
            f"hvdlib.compat: no such file: {arguments[0]}" if missing else _USAGE, file=sys.stderr
        )
        sys.exit(2)


def _run_script(path: str) -> None:
    # Python makes __file__ absolute and leaves sys.argv[0] as typed. runpy makes the two equal.
    with open(path, "rb") as script:
        code = compile(script.read(), path, "exec", dont_inherit=True)
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = path
    exec(code, vars(module))
