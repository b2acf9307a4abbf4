"""Sphinx's settings for the manual. `ci/docs` builds it."""

import importlib
import inspect
import re
from importlib.metadata import version as installed_version
from itertools import takewhile
from textwrap import indent
from typing import Any

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util.inspect import DefaultValue

import hvdlib

project = "hvdlib"
release = version = installed_version("hvdlib")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 4
default_role = "code"
autodoc_inherit_docstrings = False  # Those would be the frameworks' text.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 200

html_theme = "furo"
html_title = f"hvdlib {release}"
html_show_copyright = html_show_sourcelink = False
copybutton_exclude = ".gp, .go"  # Prompts and output.
copybutton_copy_empty_lines = True

# `<!-- api: MODULE [NAME ...] -->` becomes the docstrings of those names. Without names it stands
# for all of the module's that no page has listed, so a new name needs no change to a page.
_API = re.compile(r"<!-- api: ([\w.]+)([\w.\s]*?) -->")
# `<!-- methods: NAME CLASS -->` shows a private class's methods as those of the object NAME.
_METHODS = re.compile(r"<!-- methods: (\w+) ([\w.]+)\.(\w+) -->")
# An object that several modules offer is shown under the first of these that has it.
_OWNERS = ("hvdlib", "hvdlib.elastic", "hvdlib.tensorflow")


def _default(parameter: inspect.Parameter) -> object:
    """As a program would write it."""
    value = parameter.default
    if value is hvdlib.global_process_set:
        return DefaultValue("global_process_set")
    if parameter.name == "op" and value == hvdlib.Average:
        return DefaultValue("Average")
    if parameter.name == "compression" and value is not None:
        return DefaultValue("Compression.none")
    if value is parameter.empty or isinstance(value, None | int | float | str | tuple):
        return value
    # Never a repr: that of os.environ would put the build's secrets on the site.
    return DefaultValue(getattr(value, "__name__", "..."))


def _signature(function: Any) -> str:
    parameters = [
        each.replace(annotation=each.empty, default=_default(each))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _replace_signature(
    app: Any, kind: str, name: str, value: Any, options: Any, signature: str | None, result: Any
) -> tuple[str, None] | None:
    return (_signature(value), None) if signature else None


def _own_names(module: Any) -> list[str]:
    owners = list(map(importlib.import_module, takewhile(module.__name__.__ne__, _OWNERS)))
    return [
        name
        for name in module.__all__
        if callable(value := getattr(module, name))
        and not any(getattr(owner, name, None) is value for owner in owners)
    ]


def _entries(match: re.Match[str], listed: set[tuple[str, str]]) -> str:
    module = importlib.import_module(match[1])
    names = match[2].split() or [n for n in _own_names(module) if (match[1], n) not in listed]
    lines = ["```{eval-rst}", f".. currentmodule:: {match[1]}"]
    for name in names:
        value = getattr(module, name)
        if not value.__doc__:
            raise ValueError(f"{match[1]}.{name} has no docstring")
        if inspect.isclass(value):
            lines += ["", f".. autoclass:: {name}", "   :members:"]
        else:
            lines += ["", f".. autofunction:: {name}"]
    return "\n".join([*lines, "```"])


def _methods(match: re.Match[str]) -> str:
    lines = ["```{eval-rst}", ".. currentmodule:: None"]
    for name, member in vars(getattr(importlib.import_module(match[2]), match[3])).items():
        if not name.startswith("_") and inspect.isfunction(member) and member.__doc__:
            text = str(GoogleDocstring(inspect.cleandoc(member.__doc__)))
            lines += [
                "",
                f".. method:: {match[1]}.{name}{_signature(member)}",
                "",
                indent(text, "   "),
            ]
    return "\n".join([*lines, "```"])


def _insert_docstrings(app: Any, page: str, source: list[str]) -> None:
    listed = {(module, name) for module, names in _API.findall(source[0]) for name in names.split()}
    source[0] = _API.sub(lambda match: _entries(match, listed), source[0])
    source[0] = _METHODS.sub(_methods, source[0])


def setup(app: Any) -> None:
    app.connect("source-read", _insert_docstrings)
    app.connect("autodoc-process-signature", _replace_signature)
