"""Kills random workers of an elastic job at random steps, and checks what the others log.

    python -m elastic.soak --kills 200    # in suites/

The kills come from outside, so they land anywhere in a step: in the allreduce, in the commit, or in
between. Some are followed at once by another, which lands in the recovery.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import tempfile
import time

from elastic.elastic_job import PATIENCE, REPLACING, ElasticJob

LENGTH, BATCH = 1 << 17, 12

# A step's samples are the same however many ranks share them, so the weights have a closed form.
PROGRAM = f"""
    hvdlib.init()
    state = hvdlib.elastic.ObjectState(weights=np.zeros({LENGTH}, "i8"), step=0)

    @hvdlib.elastic.run
    def train(state):
        log("resume", step=state.step)
        while not hvdlib.broadcast_object(os.path.exists("stop")):
            samples = range(state.step * {BATCH}, (state.step + 1) * {BATCH})
            own = sum(samples[hvdlib.rank() :: hvdlib.size()])
            state.weights += np.arange({LENGTH}) * own
            if hvdlib.rank():
                state.weights[:] = np.arange({LENGTH}) * own
            hvdlib.allreduce_(state.weights, op=hvdlib.Sum)
            state.step += 1
            state.commit()
            log("commit", step=state.step)

    train(state)
    total = sum(range(state.step * {BATCH}))
    log("end", step=state.step, right=bool((state.weights == np.arange({LENGTH}) * total).all()))
"""


def _follow(job):
    with open(job.folder / "log") as file:
        line, heard = "", time.monotonic()
        while True:
            line += file.readline()
            if line.endswith("\n"):
                yield json.loads(line)
                line, heard = "", time.monotonic()
            else:
                assert job.process.poll() is None, job.output[-5000:]
                assert time.monotonic() < heard + PATIENCE, "the job hangs"
                time.sleep(0.001)


def _await_step(events, step, dead):
    """The pids, by rank, of three or more living workers that have all committed one later step."""
    pids, current = {}, None
    for event in events:
        if event["event"] == "commit" and event["step"] >= step:
            if current != (event["step"], event["size"]):
                pids, current = {}, (event["step"], event["size"])
            pids[event["rank"]] = event["pid"]
            if len(pids) == event["size"] >= 3 and dead.isdisjoint(pids.values()):
                return event["step"], [pids[rank] for rank in sorted(pids)]
    raise AssertionError


def soak(folder, kills, seed):
    """Returns the seconds from each kill to the next commit without the victim."""
    dice, dead, moments, step = random.Random(seed), set(), [], 0
    with ElasticJob(folder, PROGRAM, "-np", 4, "--min-np", 1, *REPLACING) as job:
        with contextlib.closing(_follow(job)) as events:
            while len(dead) < kills:
                step, pids = _await_step(events, step + dice.randint(1, 20), dead)
                victims = dice.sample(pids, min(dice.choice([1, 1, 1, 2]), kills - len(dead)))
                for pid in victims:
                    time.sleep(dice.uniform(0, 0.02))  # Spreads the kills over the step.
                    os.kill(pid, signal.SIGKILL)
                    moments.append(time.monotonic())
                    dead.add(pid)
            _await_step(events, step + 1, dead)
        (job.folder / "stop").touch()
        log = job.finish().events()
        assert job.output.count("was killed by SIGKILL") == kills

    committed = 0
    for event in log:
        assert event["event"] != "resume" or event["step"] >= committed, f"lost a commit: {event}"
        if event["event"] == "commit":
            committed = max(committed, event["step"])
    ends = [event for event in log if event["event"] == "end"]
    assert [(end["step"], end["right"]) for end in ends] == [(committed, True)] * ends[0]["size"]
    return [_recovery(log, moment) for moment in moments]


def _recovery(log, killed):
    resumed = next(e["time"] for e in log if e["event"] == "resume" and e["time"] > killed)
    return next(e["time"] for e in log if e["event"] == "commit" and e["time"] > resumed) - killed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        seconds = soak(scratch, options.kills, options.seed)
    print(
        f"{len(seconds)} kills, no commit lost, right weights on every rank. From a kill to the "
        f"next commit: median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
    )
