"""A spawned rank's side of the control socket.

Requests and replies are lines of JSON. A space before a reply says that the step still advances.
"""

import contextlib
import faulthandler
import json
import os
import select
import socket
import threading

from hvdbench._rank.library import Message, Place
from hvdbench._rank.worker import Worker


def _exit_with_controller(channel: socket.socket) -> None:
    poller = select.poll()
    poller.register(channel, select.POLLRDHUP)
    poller.poll()
    os._exit(1)


def serve(settings: Message) -> None:
    faulthandler.enable()
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(settings["socket"])
    threading.Thread(target=_exit_with_controller, args=[channel], daemon=True).start()
    rank = int(os.environ.get("HVDLIB_RANK", 0))
    worker = Worker(settings["setup"], Place(rank, settings["ranks"], os.getcwd()))
    # A library that polls while it is idle would disturb the other contenders' samples.
    whole_life, each_step = worker.session, contextlib.nullcontext
    around, inside = (each_step, whole_life) if worker.library.polls else (whole_life, each_step)
    with channel.makefile("rb") as requests, around():
        reply: Message = {"size": worker.library.size}
        while True:
            channel.sendall(json.dumps(reply).encode() + b"\n")
            request = json.loads(requests.readline())
            if request["step"] == "stop":
                break
            with inside():
                reply = worker.answer(request, alive=lambda: channel.sendall(b" "))
    worker.library.dispose()
