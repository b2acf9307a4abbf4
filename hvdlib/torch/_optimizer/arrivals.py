"""Which gradients a backward pass has made so far, and which buckets they fill.

Each of backward's matrix products empties the caches, so code that runs between two of them costs
many times what it would in a loop. Where a pass is *expected* to make a new gradient, the hooks
therefore only put it on a list, and its state catches up when anything is about to look at it.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

from hvdlib.torch._optimizer.buckets import Bucket
from hvdlib.torch._optimizer.gradient import DENSE, EMPTY, LOCAL, Gradient


class Arrivals:
    def __init__(self) -> None:
        self.order: dict[Gradient, int] = {}  # in this pass
        self._reused: set[Gradient] = set()  # by reentrant checkpoints, so they come twice
        self._awaited: dict[Gradient, tuple[Bucket, set[Gradient]]] = {}  # with the bucket's others
        # By the thread that filled it. It waits for that thread's next gradient, by which time the
        # program's hooks on the last have run.
        self._full: dict[int, Bucket] = {}
        self._ready: dict[int, list[Bucket]] = {}
        self._expected: list[Gradient] = []
        self._logged: list[Gradient] = []
        self._thread = 0  # on which they are expected

    def begin(self, buckets: Sequence[Bucket], first: Gradient, leave_early: bool) -> None:
        """`buckets` are those that this pass is to reduce."""
        self.end()
        self.order = {}
        self._thread = thread = threading.get_ident()
        for bucket in buckets:
            if not self._reused.isdisjoint(bucket.gradients):
                continue
            members = [g for g in bucket.gradients if g.parameter.requires_grad]
            self._awaited.update(dict.fromkeys(members, (bucket, set(members))))
            if bucket.is_on_cpu:
                # The full hooks of its first gradient send off the bucket before it.
                self._expected += [
                    g for g in members[leave_early:] if g.state is EMPTY and g is not first
                ]
        for gradient in self._expected:
            gradient.expected_on, gradient.log = thread, self._logged

    def add(self, gradient: Gradient) -> list[Bucket]:
        """Returns the buckets that may leave now."""
        thread = threading.get_ident()
        self._catch_up()
        gradient.after_backward()
        if gradient in self.order:
            self._reused.add(gradient)
        self.order[gradient] = len(self.order)
        self._fill(gradient, thread)
        return self._ready.pop(thread, [])

    def stop_expecting(self) -> bool:
        """Returns whether a bucket could have left, unknown to the caller."""
        if self._expected:
            self._catch_up()
            self._expect_none()
        return bool(self._ready)

    def end(self) -> None:
        """From here on it does not matter which buckets are full."""
        self._take_logged()
        self._expect_none()
        self._awaited, self._full, self._ready = {}, {}, {}

    def _expect_none(self) -> None:
        for gradient in self._expected:
            gradient.expected_on = 0
        self._expected = []

    def _catch_up(self) -> None:
        for gradient in self._take_logged() if self._logged else ():
            self._fill(gradient, self._thread)

    def _take_logged(self) -> list[Gradient]:
        logged, order = self._logged.copy(), self.order
        del self._logged[: len(logged)]  # Another thread may have added to it.
        for gradient in logged:
            gradient.state, gradient.is_fresh, order[gradient] = LOCAL, True, len(order)
        return logged

    def _fill(self, gradient: Gradient, thread: int) -> None:
        if self._full and (full := self._full.pop(thread, None)) is not None:
            self._ready.setdefault(thread, []).append(full)
        if gradient in self._awaited and gradient.kind == DENSE:
            bucket, others = self._awaited.pop(gradient)
            others.remove(gradient)
            if not others:
                self._full[thread] = bucket
