#!/usr/bin/env python3
"""Checks that the C++ in native/, or in the folder given, includes only lower layers."""

import re
import sys
from pathlib import Path

# Each folder, lowest first, with the folders that it builds on. It may also include what those may.
LAYERS = {
    "common": [],
    "kernels": [],
    "transport": ["common"],
    "transport/shm": ["transport"],
    "transport/tcp": ["transport"],
    "transport/mpi": ["transport"],
    "transport/cuda": ["transport"],
    "algorithms": ["transport", "kernels"],
    "algorithms/host": ["algorithms", "transport/shm"],
    "algorithms/network": ["algorithms/host"],
    "algorithms/gpu": ["algorithms", "transport/cuda"],
    "backends/backend.h": ["algorithms"],
    "backends": ["backends/backend.h", "algorithms/network", "algorithms/gpu", "transport/mpi"],
    "engine/operations": ["algorithms", "transport/cuda"],
    "engine/negotiation": ["engine/operations"],
    "engine/monitor": ["engine/operations", "backends/backend.h", "transport/tcp"],
    "engine/messages": ["engine/monitor"],
    "engine": ["engine/negotiation", "engine/messages"],
    "bindings/python": ["engine", "backends"],
    "bindings/tensorflow": ["bindings/python"],
    "bindings/torch": ["bindings/python"],
    "bindings": ["bindings/tensorflow", "bindings/torch"],
    "tests": ["engine", "backends"],
}
PYTHON_HEADERS = ("pybind11/", "Python.h")


def layer_of(name: str) -> str:
    """The engine sees only the backends' interface, so that file is a layer of its own."""
    return name if name in LAYERS else name.rpartition("/")[0]


def problems_in(root: Path) -> list[str]:
    allowed: dict[str, set[str]] = {}
    for layer, below in LAYERS.items():
        allowed[layer] = {layer}.union(*(allowed[other] for other in below))
    problems = []
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cc")]):
        layer = layer_of(path.relative_to(root).as_posix())
        if layer not in allowed:
            problems.append(f"{path}: ci/includes.py has no layer for its folder")
            continue
        for quote, name in re.findall(r'#\s*include\s*(["<])(.*)[">]', path.read_text()):
            if quote == '"' or (root / name).exists():
                is_allowed = layer_of(name) in allowed[layer]
            else:
                is_allowed = layer.startswith("bindings") or not name.startswith(PYTHON_HEADERS)
            if not is_allowed:
                problems.append(f"{path}: {layer} may not include {name}")
    return problems


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "native"
    sys.exit("\n".join(problems_in(folder)) or None)
