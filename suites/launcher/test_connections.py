"""Authentication, the frames and the rendezvous, on loopback servers of the tests' own."""

import contextlib
import io
import os
import queue
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from _hvdbase import auth, framing
from hvdlib import PeerLostError
from hvdlib._bootstrap.discovery import first_node
from hvdlib._net import addresses
from hvdlib._net.deadline import Deadline
from hvdlib._net.rendezvous import Rendezvous, RendezvousClient
from hvdlib._net.server import Server, connect_to_server

pytestmark = pytest.mark.ranks(1)
PATIENCE = 60


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def start(handler):
        server = Server(addresses.LOOPBACK, "secret", handler, 2)
        stack.callback(server.close)
        server.start()
        return server.address

    return start


@pytest.fixture
def dial(stack):
    return lambda address: stack.enter_context(
        socket.create_connection(addresses.parse_address(address), PATIENCE)
    )


def exchange(address, members, rank, seconds=PATIENCE, secret="secret"):
    client = RendezvousClient(lambda: (address, secret), members, rank, Deadline(seconds))
    return client.allgather("test", f"from {rank}")


def exchange_all(address, members):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(lambda rank: exchange(address, members, rank), members))


def test_any_group_may_exchange_records_any_number_of_times(serve):
    address = serve(Rendezvous().serve)
    for members in ([0, 1], [0, 1], [7, 0, 3]):
        assert exchange_all(address, members) == [[f"from {r}" for r in members]] * len(members)


def test_a_rank_that_gave_up_learns_who_is_missing_and_may_come_again(serve):
    address = serve(Rendezvous().serve)
    with pytest.raises(PeerLostError, match=r"ranks 0, 2 did not call init\(\) within 0.5 s"):
        exchange(address, [4, 5, 6], 5, seconds=0.5)
    assert exchange_all(address, [4, 5, 6])[0] == ["from 4", "from 5", "from 6"]


def test_a_rank_that_exited_is_not_waited_for(serve):
    rendezvous = Rendezvous()
    address = serve(rendezvous.serve)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(exchange, address, [0, 1], 0)
        rendezvous.note_exit(1)
        with pytest.raises(PeerLostError, match="rank 1 exited without joining"):
            waiting.result()


def test_a_rank_of_another_job_is_refused(serve):
    callers = []
    with pytest.raises(ValueError, match="HVDLIB_SECRET must be equal"):
        exchange(serve(lambda *caller: callers.append(caller)), [0, 1], 0, secret="another")
    assert callers == []


def test_an_absent_rendezvous_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(PeerLostError, match=f"could not reach the rendezvous at {address}"):
            exchange(address, [0, 1], 0, seconds=0.2)


def test_unauthenticated_connections_are_told_nothing_and_hold_nobody_up(serve, dial):
    address = serve(Rendezvous().serve)
    request = framing.pack({"name": "test", "members": [0, 1], "record": "forged"})
    others = []
    for greeting in [b"", b"half", bytes(52), os.urandom(4096), request] * 40:
        others.append(dial(address))
        with contextlib.suppress(ConnectionError):
            others[-1].sendall(greeting)
    assert exchange_all(address, [0, 1]) == [["from 0", "from 1"]] * 2
    for other in others:
        with contextlib.suppress(ConnectionError, BlockingIOError):
            other.setblocking(False)
            assert other.recv(1) == b""


def test_a_recorded_handshake_does_not_work_again(serve, dial, monkeypatch):
    callers, said = queue.SimpleQueue(), []
    address = serve(lambda caller, _: callers.put(caller))
    send = socket.socket.sendall
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendall", lambda s, data: said.append(data) or send(s, data))
        connect_to_server(address, "secret", 5, PATIENCE).close()
    assert callers.get(timeout=PATIENCE) == 5
    hello, answer, last = said
    replay = dial(address)
    replay.sendall(hello + last)
    assert framing.read_exactly(replay.recv, len(answer)) != answer
    assert replay.recv(1) == b""
    assert callers.empty()


def test_a_listener_must_prove_the_secret_too():
    ours, impostor = socket.socketpair()
    with ours, impostor:
        impostor.sendall(bytes(48))
        with pytest.raises(ConnectionError, match="does not know this job's secret"):
            auth.authenticate(ours, b"key", 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack("!IQ", (16 << 20) + 1, 0), "the limit is 16777216"),
        (struct.pack("!IQ", 2, 5), "the limit is 4"),
        (struct.pack("!IQ", 2, 0) + b"{\xff", "malformed"),
        (struct.pack("!IQ", 10**5, 0) + b"[" * 10**5, "malformed"),
        (framing.pack({}, b"body")[:-1], "closed"),
    ],
    ids=["long message", "long body", "not JSON", "too deep", "cut short"],
)
def test_bad_frames_are_refused(data, message):
    with pytest.raises(ConnectionError, match=message):
        framing.receive(io.BytesIO(data).read, 4)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[07,09-12],m", "n07"), ("r[1-2]-g[3-4,8]x", "r1-g3x")],
)
def test_slurms_node_lists(nodes, first):
    assert first_node(nodes) == first
