"""Follows autograd through a backward pass."""

from __future__ import annotations

import threading
import weakref

from hvdlib._core.process_set import binding_of, has_peers
from hvdlib.torch import _internals
from hvdlib.torch._optimizer.gradient import Gradient
from hvdlib.torch._optimizer.reducer import Reducer
from hvdlib.torch._optimizer.sync import has_failed, recover, sync_after_backward
from hvdlib.torch._tensors import uncompiled


class _Pass:
    """A running backward pass. Only autograd holds it, so it is gone once the pass has raised."""

    def __init__(self) -> None:
        self.reached: list[Reducer] = []
        self.threads = {threading.get_ident()}
        self._caller = _program_thread()
        _internals.after_backward(self._end)

    def admit_thread(self) -> None:
        """Autograd has threads of its own for GPUs, which are no threads of the program."""
        if (caller := _program_thread()) is not None:
            if self._caller is not None:
                raise RuntimeError(
                    "two threads run backward() through parameters of a DistributedOptimizer at "
                    "once, so the ranks could not tell which gradients belong together"
                )
            self._caller = caller
        self.threads.add(threading.get_ident())

    @uncompiled
    def _end(self) -> None:
        global _running
        outer = _internals.enclosing_node()
        if outer is not None:
            # A reentrant checkpoint has run a pass of its own, within this node of the real one.
            @uncompiled
            def resume(*_: object) -> None:
                hook.remove()
                _internals.after_backward(self._end)

            hook = outer.register_hook(resume)
            return
        try:
            complete = [reducer for reducer in self.reached if reducer.completes_window]
            for reducer in self.reached:
                if reducer in complete:
                    reducer.end_window()
                else:
                    reducer.end_local_pass()
            sync_after_backward(complete)
        finally:
            _running = None
            for reducer in self.reached:
                reducer.leave_pass()


_running: weakref.ref[_Pass] | None = None
# A model on the CPU and a GPU gets its gradients on two threads.
_lock = threading.RLock()


def _program_thread() -> threading.Thread | None:
    ident = threading.get_ident()
    if (main := threading.main_thread()).ident == ident:
        return main
    known = (t for t in threading.enumerate() if not _internals.is_native_thread(t))
    return next((thread for thread in known if thread.ident == ident), None)


def before_gradient(gradient: Gradient) -> None:
    reducer = gradient.owner
    if reducer is None:
        return
    if reducer.has_begun_reducing and has_failed(reducer):
        recover(reducer)
    gradient.before_backward()


def after_gradient(gradient: Gradient) -> None:
    if (reducer := gradient.owner) is not None:
        with _lock:
            current = reducer.running_pass
            is_known = current is not None and threading.get_ident() in current.threads
            if is_known or _enter_pass(reducer, gradient):
                reducer.receive(gradient)


def _enter_pass(reducer: Reducer, gradient: Gradient) -> bool:
    """Returns whether the reducer is still to receive the gradient."""
    global _running
    current = None if _running is None else _running()
    if current is not None and threading.get_ident() not in current.threads:
        current.admit_thread()
    if current is None or reducer not in current.reached:
        process_set = reducer.options.process_set
        if binding_of(process_set) is None or not has_peers(process_set):
            gradient.clear()
            return False
        if current is None:
            current = _Pass()
            _running = weakref.ref(current)
        reducer.follow_binding()
        current.reached.append(reducer)
        reducer.current_pass = weakref.ref(current, reducer.after_failed_pass)
        reducer.begin_pass(gradient)
        return False
    return True
