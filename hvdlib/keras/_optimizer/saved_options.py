"""The options of a distributed optimizer, as its config holds them.

A saved optimizer must load without hvdlib, and refuses arguments that it does not know. So the
options that decide the result are a suffix of its name, as in `adam__passes2_mean`.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple

from hvdlib._core.dispatch import Sum
from hvdlib._core.process_set import global_process_set
from hvdlib._core.reduce_options import ReduceOptions

_SUFFIX = re.compile(r"_((?:_(?:sum|passes\d+|mean|subset|local|unscaled))+)$")


class SavedOptions(NamedTuple):
    options: dict[str, Any]  # keywords of DistributedOptimizer
    has_local_variables: bool
    has_process_set: bool = False


# A config that has not been through a file still holds the very string that it was given.
_by_identity: dict[int, tuple[str, SavedOptions]] = {}


def name_with_options(name: str, options: ReduceOptions, has_local_variables: bool) -> str:
    """A new string, which `options_in_memory` will know."""
    passes = options.backward_passes_per_step
    words = {
        "_sum": options.op == Sum,
        f"_passes{passes}": passes > 1,
        "_mean": passes > 1 and options.average_aggregated_gradients,
        "_subset": options.process_set is not global_process_set,
        "_local": has_local_variables,
        "_unscaled": has_local_variables and not options.scale_local_gradients,
    }
    suffix = "".join(word for word, applies in words.items() if applies)
    full_name = "".join([*plain_name(name), suffix and "_" + suffix])
    # Without the groups, whose variables would be kept for good.
    keywords = {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
    keywords["groups"] = None if isinstance(options.groups, list) else options.groups
    _by_identity[id(full_name)] = full_name, SavedOptions(keywords, has_local_variables)
    return full_name


def plain_name(name: str) -> str:
    return _SUFFIX.sub("", name)


def options_in_memory(name: object) -> SavedOptions | None:
    return _by_identity.get(id(name), (None, None))[1]


def options_in_name(name: str) -> SavedOptions:
    words = found[1].split("_") if (found := _SUFFIX.search(name)) else []
    options: dict[str, Any] = {}
    for word in words:
        if word.startswith("passes"):
            options["backward_passes_per_step"] = int(word.removeprefix("passes"))
    options |= {"op": Sum} if "sum" in words else {}
    options |= {"average_aggregated_gradients": True} if "mean" in words else {}
    options |= {"scale_local_gradients": False} if "unscaled" in words else {}
    return SavedOptions(options, "local" in words, "subset" in words)
