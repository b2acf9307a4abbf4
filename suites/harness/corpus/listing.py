"""The corpus's files and pairs, read without importing them."""

import ast
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Program:
    """A pair, or without a `kind` a single correct program."""

    file: str
    name: str
    kind: str | None = None
    words: tuple[str, ...] = ()

    @property
    def right(self):
        return f"{self.name}[right]" if self.kind else self.name

    @property
    def wrong(self):
        return f"{self.name}[wrong]"

    def is_explained_by(self, report):
        """With the calls, a rank and a line of the program."""
        has_place = re.search(rf"rank.*\n +{re.escape(self.file)}:\d+: ", report)
        return bool(has_place) and all(word in report for word in self.words)


def copy_to(folder, library):
    """Return the programs of "mpi" or "torch", whose files are then in `folder`."""
    shutil.copy(FOLDER / "pairs.py", folder)
    programs = []
    for path in sorted(FOLDER.glob(f"{library}_*.py")):
        shutil.copy(path, folder)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                kind, *words = _pair_arguments(node) or [None]
                programs.append(Program(path.name, node.name, kind, tuple(words)))
    return programs


def batches(programs):
    """The arguments of pytest for each run, and its programs.

    Compiled callers make the checker lenient for good, so they have a run of their own.
    """
    runs = {}
    for program in programs:
        check = "strict" if program.kind == "buffering" else "on"
        runs.setdefault((check, "compiled" in program.file), []).append(program)
    for (check, _), its in runs.items():
        yield [f"--ranks-check={check}", *(f"{each.file}::{each.name}" for each in its)], its


def _pair_arguments(function):
    for decorator in function.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "pair":
            return [argument.value for argument in decorator.args]
    return None
