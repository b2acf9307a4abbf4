"""`hvdlib.run`'s side of a job. hvdrun does the launching, in a process of its own, so that the
caller's threads and signal handlers stay out of it."""

import argparse
import contextlib
import os
import pickle
import queue
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from _hvdbase.signing import Frames, SignatureError
from hvdlib._launcher.cli import main as hvdrun_main
from hvdlib._launcher.cli import make_plan
from hvdlib._launcher.config.flags import make_parser, parse_command_line
from hvdlib._launcher.config.hosts import Host
from hvdlib._launcher.config.plan import Plan
from hvdlib._launcher.elastic.discovery import discover
from hvdlib._launcher.function.rank import CALLBACK_VARIABLE, MOST_PICKLE_BYTES, pickled
from hvdlib._launcher.function.rank import main as rank_main
from hvdlib._launcher.processes.commands import launcher_address, python_arguments
from hvdlib._launcher.processes.local_ranks import StartError
from hvdlib._net.server import SignedServer

# For what the ranks sent last to arrive, after hvdrun has ended.
_CLOSING_SECONDS = 30
_GRACE_AFTER_ERROR = 10  # In the caller, such as its own timeout.


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _check(arguments: Sequence[str]) -> Plan:
    return make_plan(parse_command_line(make_parser(_RaisingParser), arguments))[0]


def run_command(command: Sequence[str], flags: Sequence[str]) -> None:
    arguments = [*flags, "--", *command]
    _check(arguments)
    _results([], 0, _launch(arguments, {}))


def run_function(call: tuple[Any, ...], flags: Sequence[str], executable: str) -> list[Any]:
    payload = pickled("the function or its arguments", call)
    # The ranks' Python may be another, with its own libraries.
    libraries = (sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib")
    path = [entry for entry in map(os.path.abspath, sys.path) if not entry.startswith(libraries)]
    arguments = [*flags, "--", executable, *python_arguments(rank_main)]
    plan = _check(arguments)
    outcomes: queue.SimpleQueue[tuple[int, Any, bytes]] = queue.SimpleQueue()
    links: list[socket.socket] = []
    ended = threading.Event()

    def serve_client(rank: int, link: socket.socket, frames: Frames) -> None:
        links.append(link)
        try:
            frames.send(link.sendall, {"path": path}, payload)
            outcomes.put((rank, *frames.receive(link.recv, MOST_PICKLE_BYTES)))
        except SignatureError as error:
            refusal = {"error": f"its result was refused: {error}", "secondary": False}
            outcomes.put((rank, refusal | {"altered": True}, b""))
            return  # The rank may be blocked in sending the rest.
        except OSError:
            outcomes.put((rank, {"error": "", "secondary": False}, b""))
        ended.wait()  # A rank exits as soon as its link closes.

    try:
        listen_address = launcher_address(
            plan, [host for host in _first_hosts(plan) if not host.is_local()]
        )
    except StartError as error:
        raise RuntimeError(str(error)) from None
    secret = secrets.token_hex(32)
    server = SignedServer(listen_address, secret, serve_client, plan.size)
    with contextlib.closing(server):
        try:
            # The server starts last, so that the ranks inherit the caller's descriptor limit.
            callback = {CALLBACK_VARIABLE: f"{server.address} {secret}"}
            status = _launch(arguments, callback, server.start)
        finally:
            ended.set()
    arrived = []
    with contextlib.suppress(queue.Empty):
        for _ in links:
            arrived.append(outcomes.get(timeout=_CLOSING_SECONDS))
    if plan.elasticity is None:
        return _results(arrived, plan.size, status)
    # It is no failure of the job that some workers were lost on the way.
    counted = [each for each in arrived if status or each[1].keys() & {"rank", "altered"}]
    return _results(counted, 1, status)


def _first_hosts(plan: Plan) -> list[Host]:
    if plan.elasticity is None:
        return plan.hosts
    slots = plan.elasticity.slots
    with contextlib.suppress(ValueError):  # hvdrun will say what is wrong with the script.
        slots = slots or discover(plan.elasticity, plan.start_timeout)
    return [Host(name, range(count)) for name, count in slots.items()]


def _launch(
    arguments: Sequence[str], variables: dict[str, str], then: Callable[[], None] = lambda: None
) -> int:
    command = [sys.executable, *python_arguments(hvdrun_main), *arguments]
    with subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.DEVNULL) as hvdrun:
        try:
            then()
            return hvdrun.wait()
        except BaseException as error:
            hvdrun.terminate()
            # These two come of a signal, whose sender decides how long the ranks get.
            is_signal = isinstance(error, KeyboardInterrupt | SystemExit)
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    hvdrun.wait(None if is_signal else _GRACE_AFTER_ERROR)
            finally:
                hvdrun.kill()
            raise


def _results(arrived: list[tuple[int, Any, bytes]], size: int, status: int) -> list[Any]:
    """`arrived` is in order of arrival."""
    if failures := [(rank, outcome) for rank, outcome, _ in arrived if "error" in outcome]:
        rank, outcome = min(failures, key=lambda failure: failure[1]["secondary"])
        if outcome["error"]:
            raise RuntimeError(f"rank {rank} failed:\n\n{outcome['error'].rstrip()}")
        raise RuntimeError(f"rank {rank} died without a result; the job's exit status is {status}")
    if status or len(arrived) < size:
        raise RuntimeError(f"the job failed with exit status {status}; the cause is on stderr")
    return [pickle.loads(body) for _, _, body in sorted(arrived, key=lambda each: each[1]["rank"])]
