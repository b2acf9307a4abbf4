"""The manual's examples do what their pages say."""

import os
import re
import shlex
import subprocess
import sys
from functools import cache

import pytest

from docs.follow import follow
from docs.pages import PAGES, Command, File, read_examples
from jobs.job import tool

pytestmark = pytest.mark.ranks(1, timeout=1200)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


@each_page
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    follow(page, tmp_path, PATH)


@each_page
def test_each_python_file_is_run_before_it_is_replaced(page):
    waiting = set()
    for step in read_examples(page.read_text()).steps:
        if isinstance(step, Command):
            words = re.split(r"[\s:]+", step.text)
            collects_all = "pytest" in words and not any(word.endswith(".py") for word in words)
            waiting -= {name for name in waiting if collects_all and "test_" in name} | {*words}
        elif isinstance(step, File) and step.name.endswith(".py") and "conftest" not in step.name:
            assert step.name not in waiting
            waiting.add(step.name)
    assert not waiting


@cache
def flags_of(*command):
    text = subprocess.check_output([tool(command[0]), *command[1:], "--help"], text=True)
    switches = re.findall(r"--\[no-\]([\w-]+)", text)
    return {*re.findall(r"(?<![\w-])--?\w[\w-]*", text), *(f"--no-{name}" for name in switches)}


@each_page
def test_examples_that_need_other_machines_are_well_formed(page):
    examples = read_examples(page.read_text())
    for source in examples.python_not_run:
        compile(source, page.name, "exec")
    for script in examples.shell_not_run:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        lines = script.replace("\\\n", " ")
        for program, rest in re.findall(r"(?:^|\s)(hvdrun|hvdbench) (.*)", lines, re.MULTILINE):
            words = shlex.split(re.split(r"\b(?:python|pytest) |\|", rest)[0], comments=True)
            verb = [word for word in words[:1] if program == "hvdbench" and word.isalpha()]
            flags = {word.partition("=")[0] for word in words if re.fullmatch(r"--?\w\S*", word)}
            assert flags <= flags_of(program, *verb), f"{program} {rest}"


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```console\n$ echo 12\n1\n```", r"did not print \['1'\]"),
        ("```console\n$ echo a b\na ... c\n```", "did not print"),
        ("```console\n$ false | cat\n```", "exit 1"),
        ("<!-- fails -->\n```console\n$ true\n```", "exit 0"),
        ("```python\nx = 1\n```\n\n<!-- hidden\nassert x == 2\n-->", r"fragments.py\", line 6"),
        ("```python\nx = 1\n```\n<!-- program: 1 -->\n```python\nx\n```", "NameError"),
    ],
)
def test_a_wrong_example_is_caught(markdown, complaint, tmp_path):
    (tmp_path / "page.md").write_text(markdown)
    with pytest.raises(AssertionError, match=complaint):
        follow(tmp_path / "page.md", tmp_path, PATH)
