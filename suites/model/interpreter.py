"""A long-lived rank that runs the programs that its parent sends."""

import os
import sys
from multiprocessing.connection import Client

import numpy as np

import hvdlib
from model.steps import AddSet, Join, Message, Raised, Reject, RemoveSet, Submit, Wait


def on_the_usual_line(function, *args, **options):
    return function(*args, **options)


def spelled(name):
    """The long name takes more than one round to announce."""
    return name * 2500 if name == "long" else name


class Interpreter:
    def __init__(self):
        self.sets = {tuple(range(hvdlib.size())): hvdlib.global_process_set}
        self.handles = {}
        self.received = {}

    def run(self, script):
        outcomes = {}
        for step in script:
            try:
                outcomes[step.label] = self.perform(step)
            except Exception as error:
                ranks = getattr(error, "ranks", None)
                outcomes[step.label] = Raised(type(error).__name__, ranks, str(error))
        return outcomes

    def perform(self, step):
        match step:
            case Submit():
                return self.submit(step)
            case Message():
                return self.message(step)
            case Wait():
                result = hvdlib.synchronize(self.handles.pop(step.label))
                received = self.received.pop(step.label, None)
                return as_list(result) if received is None else [result, received]
            case Reject():
                tensor = np.ones(2, "float32" if step.name else "U1")
                options = {"name": spelled(step.name), "process_set": self.sets[step.members]}
                if step.from_the_usual_line:
                    return on_the_usual_line(hvdlib.allreduce_async, tensor, **options)
                return hvdlib.allreduce_async(tensor, **options)
            case Join():
                return hvdlib.join()
            case AddSet():
                self.sets[step.members] = hvdlib.add_process_set(step.members)
                return self.sets[step.members].process_set_id
            case RemoveSet():
                return hvdlib.remove_process_set(self.sets.pop(step.members))
        raise TypeError(step)

    def message(self, step):
        tensor = step.tensor(hvdlib.rank())
        call = getattr(hvdlib, ("send" if step.sends else "recv") + "_async" * (not step.blocking))
        outcome = call(tensor, step.peer, step.tag, self.sets[step.members])
        if step.blocking:
            return [] if step.sends else [outcome, tensor]
        self.handles[step.label] = outcome
        self.received[step.label] = None if step.sends else tensor
        return None

    def submit(self, step):
        call, rank = step.call, hvdlib.rank()
        options = {"process_set": self.sets[step.members]}
        if call.kind == "barrier":
            return as_list(on_the_usual_line(hvdlib.barrier, **options))
        if call.root is not None:
            options["root_rank"] = call.root
        if call.kind in ("alltoall", "scatter"):
            options["splits"] = step.splits(rank)
        if call.op is not None:
            options |= {"op": call.op, "postscale_factor": call.postscale}

        inputs = step.inputs(rank)
        # Mostly all ranks use shared memory, and sometimes all but one.
        if step.in_place and step.label % 8 != rank:
            inputs = list(map(in_shared_memory, inputs))
        grouped = len(inputs) > 1
        in_place = step.in_place and call.kind in ("allreduce", "broadcast")
        form = "grouped_" * grouped + call.kind + "_async" * (not step.blocking) + "_" * in_place
        tensors = inputs if grouped else inputs[0]
        outcome = on_the_usual_line(
            getattr(hvdlib, form), tensors, name=spelled(step.name), **options
        )
        if step.blocking:
            return as_list(outcome)
        self.handles[step.label] = outcome
        return None


def in_shared_memory(array):
    copy = hvdlib.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def as_list(result):
    return [result] if isinstance(result, np.ndarray) else list(result or ())


def run_job(job, rank):
    if rank >= len(job.scripts):
        return None
    os.environ.update({f"HVDLIB_{key.upper()}": str(value) for key, value in job.settings.items()})
    hvdlib.init(range(len(job.scripts)))
    try:
        return Interpreter().run(job.scripts[rank])
    finally:
        hvdlib.shutdown()


def serve(address):
    hvdlib.init()
    rank = hvdlib.rank()
    hvdlib.shutdown()
    with Client(address, "AF_UNIX") as parent:
        parent.send(rank)
        while (program := parent.recv()) is not None:
            parent.send([run_job(job, rank) for job in program])


if __name__ == "__main__":
    serve(sys.argv[1])
