from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Options:
    nccl_paths: list[str]
    def __init__(
        self,
        *,
        rank: int,
        sockets: Sequence[int],
        simd: str,
        fusion_threshold: int,
        cache_capacity: int,
        compare_sites: bool,
        stall_seconds: tuple[float, float, float],
        oversubscribed: bool,
        main_thread: int,
    ) -> None: ...
    def use_shm(
        self,
        memfd: int,
        pids: Sequence[int],
        heaps: Sequence[int],
        chunk_bytes: int,
        pull_threshold: int,
        measure_paths: bool,
        /,
    ) -> None: ...
    def watch_exits(self, sockets: Sequence[int], /) -> None: ...
    def poll_for_peers(self) -> None: ...
    def limit_threads(self, only_thread: int, /) -> None: ...

class MpiLibrary:
    def __init__(
        self,
        *,
        path: str,
        byte: int,
        uint32: int,
        uint64: int,
        float32: int,
        float64: int,
        sum: int,
        in_place: int,
    ) -> None: ...

class GpuMemory:
    def copy_to(self, tensor: object, /) -> None: ...

class Placement: ...

class Work:
    def poll(self) -> bool: ...
    def wait(self) -> None: ...
    def result(self) -> Any: ...

class Session:
    def __init__(self, options: Options, errors: tuple[type[Exception], ...], /) -> None: ...
    def add_shm_set(self, key: int, ranks: Sequence[int], /) -> None: ...
    def add_mpi_set(
        self,
        key: int,
        ranks: Sequence[int],
        index: int,
        library: MpiLibrary,
        job_comm: int,
        tag: int,
        set_comm: int,
        placement: Placement | None,
        /,
    ) -> None: ...
    def add_tcp_set(
        self,
        key: int,
        ranks: Sequence[int],
        placement: Placement | None,
        for_rounds: Sequence[int],
        for_data: Sequence[int],
        /,
    ) -> None: ...
    def place(self, labels: Sequence[int], local_ranks: Sequence[int], /) -> Placement: ...
    def remove_set(self, key: int, /) -> None: ...
    def run(
        self,
        key: int,
        members: int,
        kind: int,
        name: str | None,
        inputs: list[object],
        outputs: list[object],
        detail: object,
        /,
    ) -> Any: ...
    def submit(
        self,
        key: int,
        members: int,
        kind: int,
        name: str | None,
        inputs: list[object],
        outputs: list[object],
        detail: object,
        /,
    ) -> Work: ...
    def route(self, key: int, members: int, /) -> object: ...
    def reject(self, key: int, /) -> None: ...
    def trace_to(self, fd: int, /) -> None: ...
    def abort(self, how: str, /) -> None: ...
    def shutdown(self, how: str, /) -> None: ...
    def inherited(self) -> bool: ...
    def broken(self) -> bool: ...
    def stalled(self) -> bool: ...
    def questions_heard(self) -> int: ...
    def pending_operations(self) -> list[str]: ...

def simd_levels() -> list[str]: ...
def nccl_version(paths: Sequence[str], /) -> int: ...
def shortcut(
    general: Callable[..., Any],
    kind: int,
    in_place: bool,
    of_capsules: bool,
    runtime: dict[str, Any],
    default_set: object,
    /,
) -> Callable[..., Any]: ...
def shared_bytes(count: int, /) -> NDArray[np.uint8]: ...
def heap_descriptor() -> int: ...
def set_summons_handler(handler: Callable[[int, bool], bool], /) -> None: ...
def calling_threads() -> list[int]: ...
def limit_finalization() -> None: ...
def add_library_folder(folder: str, /) -> None: ...
def call_site() -> str: ...
def load_tensorflow(library: str, /) -> None: ...
def register_tensorflow_op(
    name: str,
    kind: int | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Sequence[str],
    /,
) -> None: ...
def attach_tensorflow(
    session: Session,
    rank: int,
    local_rank: int,
    local_size: int,
    sets: Sequence[tuple[int, int, Sequence[int], int | None]],
    /,
) -> None: ...
def detach_tensorflow() -> None: ...
def deferring_interrupts(method: Callable[..., None], /) -> Callable[..., None]: ...
