"""The `ranks` marker: checking it, and making one pytest item for each size and seed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pytest

from hvdtest import _pytest_internals as internals
from hvdtest._faults import Fault, is_fatal
from hvdtest._integrations import other_plugins
from hvdtest._settings import SETTINGS
from hvdtest._shared.case import Case, Spec
from hvdtest._sim import gpus

DESCRIPTION = (
    "ranks(*sizes, timeout=None, fresh=False, env=None, mpi=True, seeds=None, faults=(), "
    "check=True): "
    "run the test on that many processes, once for each size."
)
VARIANT_FIXTURE = "_hvdtest_variant"


class MarkerError(ValueError):
    pass


@dataclass(frozen=True)
class _Variant:
    size: int
    seed: int | None


def parametrize(metafunc: pytest.Metafunc) -> None:
    if variants := _named_variants(metafunc.definition):
        metafunc.fixturenames.append(VARIANT_FIXTURE)
        metafunc.parametrize(
            VARIANT_FIXTURE, list(variants.values()), ids=list(variants), indirect=True
        )


def expand_unittest(
    nodes: Sequence[pytest.Item | pytest.Collector],
) -> Iterator[pytest.Item | pytest.Collector]:
    for node in nodes:
        if internals.is_unittest_method(node) and (variants := _named_variants(node)):
            for label, variant in variants.items():
                yield internals.parametrize_unittest(node, VARIANT_FIXTURE, variant, label)
        else:
            yield node


def describe(item: pytest.Item) -> Case:
    """Say how and where `item` runs."""
    try:
        spec, problem = _resolve(item), None
    except MarkerError as error:
        spec, problem = Spec(), f"bad ranks marker: {error}"
    return Case(
        item.nodeid,
        item.location,
        str(item.path),
        spec,
        problem,
        marked=_find(item) is not None,
        uses_world=uses_world(item),
        reruns=other_plugins.reruns(item),
        nodes=tuple(map(str, item.listchain()[1:])) if item.config.option.collectonly else (),
    )


def uses_world(item: pytest.Item) -> bool:
    """Many projects have a fixture of that name."""
    return internals.fixture_module(item, "world") == "hvdtest.plugin"


def asks_for_hvdtest(item: pytest.Item) -> bool:
    return _find(item) is not None or uses_world(item)


def is_always_skipped(item: pytest.Item) -> bool:
    """A skip mark from elsewhere, such as a conftest file, may depend on the job's size."""
    owners = (getattr(item, "function", None), getattr(item, "cls", None))
    marks = [mark for owner in filter(None, owners) for mark in internals.own_marks(owner)]
    return any(mark.name == "skip" for mark in marks)


def _find(item: pytest.Item) -> pytest.Mark | None:
    return None if item.config.stash[SETTINGS].foreign_marker else item.get_closest_marker("ranks")


def _resolve(item: pytest.Item) -> Spec:
    spec, variants = _read(item)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    variant = params.get(VARIANT_FIXTURE)
    if not isinstance(variant, _Variant) or variant not in variants:
        if len(variants) > 1 and isinstance(item, pytest.Function):
            raise MarkerError(
                "several sizes or seeds must be asked for on the function, class or module, "
                "not on one parameter or after collection"
            )
        variant = variants[0]
    for fault in spec.faults:
        if fault.rank >= variant.size:
            raise MarkerError(f"cannot {fault}: the test has {variant.size} rank(s)")
    if len({fault.rank for fault in spec.faults if is_fatal(fault)}) == variant.size:
        raise MarkerError("the faults leave no rank to finish the test")
    simulated = gpus.FIXTURE in getattr(item, "fixturenames", ())
    return replace(spec, size=variant.size, seed=variant.seed, simulated_gpus=simulated)


def _named_variants(item: pytest.Item) -> dict[str, _Variant]:
    """Variants by parameter id; none where the plain test id says it all."""
    try:
        _, variants = _read(item)
    except MarkerError:
        return {}  # `describe` reports it, for the tests that are selected.
    several_sizes = len({variant.size for variant in variants}) > 1
    named = {}
    for variant in variants:
        parts = [f"ranks{variant.size}"] * several_sizes
        parts += [f"seed{variant.seed}"] * (variant.seed is not None)
        if parts:
            named["-".join(parts)] = variant
    return named


def _read(item: pytest.Item) -> tuple[Spec, list[_Variant]]:
    settings = item.config.stash[SETTINGS]
    mark = _find(item)
    sizes, options = (mark.args, dict(mark.kwargs)) if mark else ((), {})
    for size in sizes:
        _require(type(size) is int and size >= 1, "a size", size, "a positive integer")
    seeds = _seeds(options.pop("seeds", None))
    if settings.seed is not None:
        chosen: Sequence[int] = [settings.seed]
    else:
        chosen = range(settings.seeds) if settings.seeds else seeds
    variants = [
        _Variant(size, seed)
        for size in dict.fromkeys(sizes or settings.sizes or (1,))
        for seed in (chosen if chosen and (size > 1 or seeds) else [None])
    ]
    return _spec(options, settings.check), variants


def _spec(options: dict[str, Any], setting: str) -> Spec:
    timeout = options.pop("timeout", None)
    fresh = options.pop("fresh", False)
    env = options.pop("env", None) or {}
    mpi = options.pop("mpi", True)
    faults = options.pop("faults", ())
    check = options.pop("check", True)
    if options:
        raise MarkerError(
            f"unknown argument {next(iter(options))!r}; "
            "the arguments are timeout, fresh, env, mpi, seeds, faults and check"
        )
    is_seconds = type(timeout) in (int, float) and timeout >= 0
    _require(timeout is None or is_seconds, "timeout", timeout, "a number of seconds")
    _require(isinstance(fresh, bool), "fresh", fresh, "True or False")
    _require(isinstance(mpi, bool), "mpi", mpi, "True or False")
    _require(
        check == "strict" or isinstance(check, bool), "check", check, 'True, False or "strict"'
    )
    is_env = isinstance(env, Mapping) and all(
        isinstance(name, str) and name and "=" not in name and isinstance(value, str | None)
        for name, value in env.items()
    )
    _require(is_env, "env", env, "a mapping from names to strings or None")
    are_faults = isinstance(faults, list | tuple) and all(isinstance(f, Fault) for f in faults)
    _require(are_faults, "faults", faults, "a list of hvdtest.Fault")
    # MPI launchers end the whole job when one rank dies, and survivors are what such tests watch.
    fatal = any(map(is_fatal, faults))
    return Spec(
        timeout=math.inf if timeout == 0 else timeout,
        fresh=fresh or bool(env) or fatal,
        env=dict(env),
        mpi=mpi and not fatal,
        faults=tuple(faults),
        check="off" if setting == "off" or not check else setting if check is True else check,
    )


def _seeds(seeds: object) -> Sequence[int]:
    if seeds is None:
        return ()
    listed = range(seeds) if type(seeds) is int else seeds
    values = list(listed) if isinstance(listed, range | list | tuple) else []
    valid = values and all(type(seed) is int and seed >= 0 for seed in values)
    _require(valid, "seeds", seeds, "a positive count or a list of integers from 0 up")
    return list(dict.fromkeys(values))


def _require(holds: object, name: str, value: object, expected: str) -> None:
    if not holds:
        raise MarkerError(f"{name} is {value!r}, not {expected}")
