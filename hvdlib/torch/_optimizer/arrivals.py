"""Which gradients a backward pass has made so far, and which buckets they fill."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from hvdlib.torch._optimizer.buckets import Bucket
from hvdlib.torch._optimizer.gradient import DENSE, Gradient


class Arrivals:
    def __init__(self) -> None:
        self.order: dict[Gradient, int] = {}  # in this pass
        self.reused: set[Gradient] = set()  # by reentrant checkpoints, so they come twice
        self._awaited: dict[Gradient, tuple[Bucket, set[Gradient]]] = {}  # with the bucket's others
        # By the thread that filled it. It waits for that thread's next gradient, by which time the
        # program's hooks on the last have run.
        self._full: dict[int, Bucket] = {}

    def begin(self, buckets: Sequence[Bucket]) -> None:
        """`buckets` are those that this pass is to reduce."""
        self.end()
        self.order = {}
        for bucket in buckets:
            if self.reused.isdisjoint(bucket.gradients):
                members = [g for g in bucket.gradients if g.parameter.requires_grad]
                self._awaited.update(dict.fromkeys(members, (bucket, set(members))))

    def add(self, gradient: Gradient) -> Bucket | None:
        """Returns a bucket that may leave now."""
        gradient.after_backward()
        if gradient in self.order:
            self.reused.add(gradient)
        self.order[gradient] = len(self.order)
        thread = threading.get_ident()
        ready = self._full.pop(thread, None)
        if gradient in self._awaited and gradient.kind == DENSE:
            bucket, others = self._awaited.pop(gradient)
            others.remove(gradient)
            if not others:
                self._full[thread] = bucket
        return ready

    def end(self) -> None:
        """From here on it does not matter which buckets are full."""
        self._awaited, self._full = {}, {}
