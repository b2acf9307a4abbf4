"""Reads the examples out of the manual. docs/contributing.md says how a page marks them."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]

_FILE_NAME = re.compile(r"# ([\w./-]+\.\w+)\n")
_COMMENT = re.compile(r"<!--\s*(hidden|fails|not run: .+?|program: \d+)\s(.*?)-->\s*", re.DOTALL)


@dataclass
class File:
    name: str
    text: str


@dataclass
class Command:
    line: int
    text: str
    fails: bool
    shown: list[str] = field(default_factory=list)


@dataclass
class Program:
    """A page's fragments, each on the line that it has in the page."""

    ranks: int
    source: str = ""

    def add(self, line, text):
        self.source += "\n" * (line - 1 - self.source.count("\n")) + text


@dataclass
class Examples:
    steps: list[File | Command] = field(default_factory=list)
    programs: list[Program] = field(default_factory=lambda: [Program(2)])
    python_not_run: list[str] = field(default_factory=list)
    shell_not_run: list[str] = field(default_factory=list)


def read_examples(markdown):
    examples, mark = Examples(), ""
    for token in MarkdownIt().parse(markdown):
        if token.type == "fence":
            _add_block(examples, token.info, token.map[0] + 2, token.content, mark)
        elif token.type == "html_block":
            comment = _COMMENT.fullmatch(token.content.lstrip())
            if not comment:
                raise ValueError(f"line {token.map[0] + 1}: unknown comment {token.content!r}")
            mark, code = comment.groups()
            if mark == "hidden":
                examples.programs[-1].add(token.map[0] + 2, code)
            elif mark.startswith("program"):
                examples.programs.append(Program(int(mark.split()[1])))
            continue
        mark = ""
    examples.programs = [program for program in examples.programs if program.source]
    return examples


def _add_block(examples, language, line, text, mark):
    if language == "python" and mark.startswith("not run"):
        examples.python_not_run.append(text)
    elif language == "console":
        examples.steps += _commands(line, text, fails=mark == "fails")
    elif name := _FILE_NAME.match(text):
        examples.steps.append(File(name[1], text))
    elif language == "python":
        examples.programs[-1].add(line, text)
    elif not language:
        raise ValueError(f"line {line - 1}: the block has no language")
    if language == "sh":
        examples.shell_not_run.append(text)


def _commands(first_line, text, fails):
    commands = []
    for line, content in enumerate(text.splitlines(), first_line):
        if content.startswith("$ "):
            commands.append(Command(line, content[2:], fails))
        elif not commands:
            raise ValueError(f"line {line}: a console block begins with '$ '")
        elif commands[-1].text.endswith("\\"):
            commands[-1].text += "\n" + content
        elif content.strip():
            commands[-1].shown.append(content)
    return commands


def missing_lines(shown, output):
    """The lines that a page shows and the output lacks. Ranks write in any order."""
    lines = [" ".join(line.split()) for line in output.splitlines()]

    def is_there(expected):
        pattern = ".*".join(map(re.escape, re.split(r" ?\.\.\. ?", " ".join(expected.split()))))
        return any(re.fullmatch(pattern, line) for line in lines)

    return [line for line in shown if not is_there(line)]
