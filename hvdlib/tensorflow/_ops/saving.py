"""Makes `tf.saved_model.save` write graphs that hold no collective op.

A `tf.function` is traced anew for saving, and then gets the single-process replacements of its
collectives. A `ConcreteFunction` is saved as it was traced. So the graph is rewritten once it has
been serialised and before it is written, which leaves the functions that go on training untouched.
"""

from __future__ import annotations

import functools

from hvdlib._core.warnings import warn_caller
from hvdlib._savedmodel import dependencies, graphs, rewrite
from hvdlib.tensorflow import _patches


@functools.cache
def install() -> None:
    _patches.edit_saved_graphs(_make_portable)


def _make_portable(meta_graph: graphs.Proto) -> None:
    if not graphs.collectives(meta_graph):
        return
    # This cannot be an error: TensorFlow makes a module's only function its signature, unasked,
    # and that may be the train step.
    needed = dependencies.serving_dependencies(meta_graph)
    if users := sorted({user for users in needed.values() for user in users}):
        warn_caller(
            f"{' and '.join(users)} will compute what a single process would, because a saved "
            f"model cannot communicate; the first collective concerned is {next(iter(needed))}"
        )
    rewrite.replace_collectives(meta_graph)
