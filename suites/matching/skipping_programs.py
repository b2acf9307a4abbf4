"""Small programs for two ranks, whose unnamed calls all have one signature.

Each is called with `rank`, and with `total(n)`, an allreduce that returns the sum.
"""

import argparse
import contextlib
import functools
import signal
import sys

import hvdlib

SKIPPING, PAIRING = [], []


def skips(program):
    SKIPPING.append(program)
    return program


def pairs(program):
    PAIRING.append(program)
    return program


def helper(total, value):
    return total(value)


def guarded_helper(total, value, size=2):
    if size == 1:
        return value
    return total(value)


def library_guarded_helper(total):
    size = hvdlib.size()
    if hvdlib.is_initialized() and size > 1:
        total(2)


def flush(total, pending):
    size = len(pending)
    if size > 0:
        total(pending.pop())


def log_on(total, is_logging):
    if is_logging:
        total(1)


def drain(total):
    while total(0):
        pass


def leave():
    sys.exit()


def complain():
    raise Done


def primed_drain(total):
    active = total(0)
    while active:
        active = total(0)


@functools.cache
def cached(total):
    return total(1)


class Done(Exception):
    pass


class Trainer:
    world_size, is_open, is_initialized = 2, True, False

    def __init__(self, total):
        self.total = total

    def __call__(self):
        self.total(3)

    def sync(self):
        self.total(2)

    def average(self):
        if self.world_size > 1:
            self.total(2)

    def prepare(self):
        if not self.is_initialized:
            self.total(4)
            self.is_initialized = True

    def close(self):
        if self.is_open:
            self.is_open = False
            self.total(4)


@skips
def call_under_a_condition(rank, total):
    if rank == 0:
        total(1)
    total(2)


@skips
def conditional_expression(rank, total):
    first = total(1) if rank else 0
    return first + total(2)


@skips
def other_work_and_checks_in_between(rank, total):
    if rank == 1:
        total(1)
    else:
        str(rank)
    for index in range(3):
        if index == 7:
            raise ValueError(f"index {index} is impossible")
    assert rank < 2
    with contextlib.nullcontext():
        total(2)


@skips
def two_calls_skipped(rank, total):
    if rank == 0:
        total(1)
        total(2)
    total(3)


@skips
def uneven_loop(rank, total):
    for _ in range(2 + rank):
        total(1)
    total(2)


@skips
def uneven_while_loop(rank, total):
    steps = 1 + rank
    while steps:
        total(1)
        steps -= 1
    total(2)


@skips
def start_of_an_iteration(rank, total):
    for step in range(5):
        if rank == 0 and step == 3:
            total(1)
        total(2)


@skips
def end_of_an_iteration(rank, total):
    for step in range(5):
        total(2)
        if rank == 0 and step == 3:
            total(1)


@skips
def iteration_left_early(rank, total):
    for step in range(5):
        total(1)
        if rank == 0 and step == 2:
            continue
        total(2)


@skips
def exception_before_the_call(rank, total):
    try:
        total(1 // rank)
    except ZeroDivisionError:
        str(rank)
    total(2)


@skips
def call_in_a_handler(rank, total):
    try:
        str(1 // rank)
    except ZeroDivisionError:
        total(1)
    total(2)


@skips
def through_one_helper(rank, total):
    if rank == 0:
        helper(total, 1)
    helper(total, 2)


@skips
def through_a_helper_with_a_guard(rank, total):
    if rank == 0:
        guarded_helper(total, 1)
    guarded_helper(total, 2)


@skips
def through_a_method_with_a_guard(rank, total):
    trainer = Trainer(total)
    if rank == 0:
        trainer.average()
    trainer.average()


@skips
def through_a_helper_that_asks_the_library(rank, total):
    if rank == 0:
        library_guarded_helper(total)
    library_guarded_helper(total)


@skips
def before_a_counting_loop(rank, total):
    if rank == 0:
        total(1)
    total(2)
    steps = 2
    while steps:
        steps = abs(steps - 1)


@skips
def condition_inside_a_helper(rank, total):
    log_on(total, rank == 0)
    helper(total, 2)


@skips
def before_a_method(rank, total):
    trainer = Trainer(total)
    if rank == 0:
        total(1)
    trainer.sync()


@skips
def before_a_callable_object(rank, total):
    trainer = Trainer(total)
    if rank == 0:
        trainer.sync()
    trainer()


@pairs
def two_branches(rank, total):
    for step in range(4):
        if (step + rank) % 2:
            total(1)
        else:
            total(2)
    total(3)


@pairs
def opposite_conditions(rank, total):
    if rank == 0:
        total(1)
    if rank != 0:
        total(2)


@pairs
def early_return(rank, total):
    if rank == 0:
        total(1)
        return
    total(2)


@pairs
def later_return(rank, total):
    if rank == 0:
        total(1)
    if rank == 0:
        return
    total(2)


@pairs
def stand_in_then_continue(rank, total):
    for step in range(4):
        if step == rank:
            total(0)
            continue
        total(1)


@pairs
def stand_in_in_a_handler(rank, total):
    for step in range(4):
        try:
            total(1 // (step - rank))
        except ZeroDivisionError:
            total(0)


@pairs
def stand_in_after_a_handler(rank, total):
    for step in range(4):
        failed = False
        try:
            total(1 // (step - rank))
        except ZeroDivisionError:
            failed = True
        if failed:
            total(0)


@pairs
def padding_loop(rank, total):
    for _ in range(1 + 2 * rank):
        total(1)
    for _ in range(3 - 2 * rank):
        total(0)


@pairs
def draining_loop(rank, total):
    for _ in range(3 * rank):
        total(1)
    while total(0):
        pass


@pairs
def draining_helper(rank, total):
    for _ in range(3 * rank):
        helper(total, 1)
    drain(total)


@pairs
def primed_draining_loop(rank, total):
    for _ in range(3 * rank):
        total(1)
    active = total(0)
    while active:
        active = total(0)


@pairs
def primed_draining_helper(rank, total):
    for _ in range(3 * rank):
        total(1)
    primed_drain(total)


@pairs
def helper_that_communicates_once(rank, total):
    trainer = Trainer(total)
    if rank == 0:
        trainer.close()
    trainer.close()


@pairs
def helper_that_initializes_once(rank, total):
    trainer = Trainer(total)
    if rank == 0:
        trainer.prepare()
    trainer.prepare()


@pairs
def helper_with_a_size_of_its_own(rank, total):
    pending = [1]
    if rank == 0:
        flush(total, pending)
    flush(total, pending)


@pairs
def cached_helper(rank, total):
    if rank == 0:
        cached(total)
    cached(total)


@pairs
def helper_that_an_argument_turns_off(rank, total):
    if rank == 0:
        log_on(total, True)
    log_on(total, rank != 0)


@pairs
def raising_function_after_the_call(rank, total):
    with contextlib.suppress(Done):
        if rank == 0:
            total(1)
            complain()
        total(2)


@pairs
def usage_error_after_the_call(rank, total):
    parser = argparse.ArgumentParser()
    with contextlib.suppress(SystemExit):
        if rank == 0:
            total(1)
            parser.error("no such file")
        total(2)


@pairs
def last_word_before_leaving_a_loop(rank, total):
    running, step = True, 0
    while running:
        running = total(1) == 2
        step += 1
        if running and rank == 0 and step == 2:
            total(0)
            running = False


@pairs
def loop_left_by_an_exception(rank, total):
    with contextlib.suppress(Done):
        for _ in range(2 + rank):
            if total(1) < 2:
                raise Done
        total(0)


@pairs
def server_that_never_returns(rank, total):
    def serve():
        while True:
            str(1 // int(total(0)))

    with contextlib.suppress(ZeroDivisionError):
        if rank == 0:
            serve()
        total(1)
        total(0)


@pairs
def exit_after_the_call(rank, total):
    with contextlib.suppress(SystemExit):
        if rank == 0:
            total(1)
            sys.exit()
        total(2)


@pairs
def exit_through_a_function(rank, total):
    with contextlib.suppress(SystemExit):
        if rank == 0:
            total(1)
            leave()
        total(2)


@pairs
def conditions_inside_one_helper(rank, total):
    log_on(total, rank == 0)
    log_on(total, rank == 1)


@pairs
def roles_with_methods(rank, total):
    class Sender:
        def send(self):
            total(1)

        def receive(self):
            pass

    class Receiver:
        def send(self):
            pass

        def receive(self):
            total(2)

    role = Receiver() if rank else Sender()
    role.send()
    role.receive()


@pairs
def different_functions(rank, total):
    def server():
        total(1)
        total(2)

    def worker():
        for _ in range(2):
            helper(total, 3)

    (worker if rank else server)()


@pairs
def recursion_from_two_branches(rank, total):
    def walk(depth):
        if depth:
            walk(depth - 1)
        total(depth)

    if rank == 0:
        walk(2)
    else:
        for _ in range(3):
            walk(0)


@pairs
def abandoned_generator(rank, total):
    def steps():
        if rank == 0:
            total(1)
            yield
        total(2)
        yield

    next(steps())


@pairs
def signal_handler_at_different_lines(rank, total):
    def checkpoint(*_):
        total(1)

    previous = signal.signal(signal.SIGUSR1, checkpoint)
    if rank == 0:
        signal.raise_signal(signal.SIGUSR1)
    signal.raise_signal(signal.SIGUSR1 if rank else signal.SIGURG)
    signal.signal(signal.SIGUSR1, previous)
