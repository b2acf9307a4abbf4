"""pdb on a rank, with its prompt in the controller's terminal."""

from __future__ import annotations

import io
import pdb
import sys
from collections.abc import Generator
from typing import Any, ClassVar

import pytest

from hvdtest._errors import is_secondary
from hvdtest._shared import messages as m
from hvdtest._worker.link import Link
from hvdtest._worker.output import Terminal


class _Console(io.TextIOBase):
    """What is written shows at the end of each line. What is left by then is the prompt."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._text = ""

    def write(self, text: str) -> int:
        lines, end, self._text = (self._text + text).rpartition("\n")
        if end:
            self._link.send(m.Output(lines, is_labelled=False))
        return len(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        prompt, self._text = self._text, ""
        typed: m.Typed = self._link.ask(lambda serial: m.Prompt(serial, prompt))
        return typed.line


class RankPdb(pdb.Pdb):
    """pytest makes these, as if `--pdbcls` named this class."""

    link: ClassVar[Link]

    def __init__(self, *args: Any, **options: Any) -> None:
        console = _Console(self.link)
        options.update(stdin=console, stdout=console, nosigint=True, skip=["hvdtest.*"])
        super().__init__(*args, **options)

    def get_stack(self, f: Any, t: Any) -> Any:
        """After an error of the checker's, the innermost frame is the program's."""
        stack, current = super().get_stack(f, t)
        while len(stack) > 1 and self.is_skipped_module(stack[-1][0].f_globals.get("__name__", "")):
            stack.pop()
        return stack, min(current, len(stack) - 1)

    def set_continue(self) -> None:
        self.link.send(m.Resumed())
        super().set_continue()


class Debugging:
    """The plugin. Register it before pytest is configured."""

    def __init__(self, config: pytest.Config, link: Link, terminal: Terminal) -> None:
        self._config, self._terminal = config, terminal
        self._console = _Console(link)
        self._post_mortem: Any = None
        RankPdb.link = link
        config.option.usepdb_cls = (__name__, RankPdb.__name__)

    def pytest_sessionstart(self) -> None:
        """pytest would stop at every failure, and at errors that the controller reports."""
        if self._config.pluginmanager.has_plugin("pdbinvoke"):
            self._post_mortem = self._config.pluginmanager.unregister(name="pdbinvoke")

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: Any
    ) -> None:
        if self._post_mortem and call.excinfo and not is_secondary(call.excinfo.value):
            with self._terminal.shown_on(self._console):
                self._post_mortem.pytest_exception_interact(node, call, report)

    @pytest.hookimpl(wrapper=True)
    def pytest_enter_pdb(self) -> Generator[None]:
        """What the program prints between prompts. Capturing puts its own streams back."""
        if self._config.getoption("capture") in ("fd", "sys"):
            sys.stdout = sys.stderr = self._console
        return (yield)
