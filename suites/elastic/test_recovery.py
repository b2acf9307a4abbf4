"""Workers die at chosen points, and the others go on."""

import pytest

from elastic.elastic_job import DISCOVERY, REPLACING
from elastic.soak import soak
from jobs.job import clean_environment

pytestmark = pytest.mark.ranks(1)

COUNTING = """
    class Fuse:
        def __deepcopy__(self, memo):
            if os.environ.get("ARMED") == "True":
                die()
            return self

    hvdlib.init()
    state = hvdlib.elastic.ObjectState(totals=[], fuse=Fuse(), step=0)

    @hvdlib.elastic.run
    def train(state):
        log("resume", step=state.step)
        while state.step < 6:
            doomed = NUMBER == VICTIM and state.step == 3
            ones = np.ones(1 << 22, "f4")
            if doomed and WHERE == "before":
                die()
            handle = hvdlib.allreduce_async_(ones, op=hvdlib.Sum)
            while doomed and WHERE == "allreduce" and (ones[:: 1 << 14] == 1).all():
                hvdlib.poll(handle)
            if doomed and WHERE == "allreduce":
                die()
            state.totals.append(np.unique(hvdlib.synchronize(handle)).tolist())
            state.step += 1
            os.environ["ARMED"] = str(doomed and WHERE == "commit")
            state.commit()

    train(state)
    log("end", totals=state.totals)
"""


@pytest.mark.parametrize(
    ("victim", "where", "backend", "steps"),
    [
        (0, "before", "auto", [3]),
        (0, "allreduce", "auto", [3, 4]),
        (2, "allreduce", "tcp", [3, 4]),
        (0, "commit", "tcp", [3, 4]),
        (1, "commit", "auto", [3, 4]),
    ],
)
def test_the_survivors_resume_from_one_commit(launch_elastic, victim, where, backend, steps):
    source = f"    VICTIM, WHERE = {victim}, {where!r}" + COUNTING
    env = clean_environment(HVDLIB_BACKEND=backend)
    job = launch_elastic(source, "-np", 4, "--min-np", 2, env=env).finish()
    survivors = [worker for worker in range(4) if worker != victim]
    resumed = sorted(job.column("resume", "worker", "rank", "size", "step")[4:])
    step = resumed[0][-1]
    assert step in steps
    assert resumed == [(worker, rank, 3, step) for rank, worker in enumerate(survivors)]
    assert job.column("end", "totals") == [([[4]] * step + [[3]] * (6 - step),)] * 3
    assert len(set(job.column(None, "pid"))) == 4
    assert f"hvdrun: worker {victim} on localhost was killed by SIGKILL" in job.output


def test_ten_random_kills(tmp_path):
    assert len(soak(tmp_path, kills=10, seed=1)) == 10


def test_a_replacement_gets_the_state_and_the_local_rank(launch_elastic):
    source = """
        hvdlib.init()
        state = hvdlib.elastic.ObjectState(origin=NUMBER, step=0)
        state.register_reset_callbacks([lambda: log("reset")])

        @hvdlib.elastic.run
        def train(state):
            if state.step == 0:
                state.step = 7
                state.commit()
                hvdlib.barrier()
            if NUMBER == 0:
                die()
            hvdlib.barrier()
            await_size(state, 3)
            return state.origin, state.step

        log("end", result=train(state), local=hvdlib.local_rank())
    """
    job = launch_elastic(source, "-np", 3, "--min-np", 1, *REPLACING).finish()
    ends = sorted(job.column("end", "worker", "rank", "local", "result"))
    assert ends == [(1, 0, 1, [0, 7]), (2, 1, 2, [0, 7]), (3, 2, 0, [0, 7])]
    assert {worker for (worker,) in job.column("reset", "worker")} == {1, 2}


def test_a_death_during_the_sync_loses_nothing(launch_elastic):
    source = """
        class Halves(hvdlib.elastic.ObjectState):
            second = 0
            def save(self):
                super().save()
                self.kept = self.second
            def restore(self):
                super().restore()
                self.second = self.kept
            def sync(self):
                super().sync()
                if NUMBER == 0 and self.first == "new":
                    die()
                self.second = hvdlib.broadcast_object(self.second)

        hvdlib.init()
        state = Halves(first=None)
        state.first = state.second = NUMBER

        @hvdlib.elastic.run
        def train(state):
            if hvdlib.size() == 3:
                if NUMBER == 0:
                    state.first = state.second = "new"
                state.on_hosts_updated()
                state.check_host_updates()
            log("end", halves=[state.first, state.second])

        train(state)
    """
    job = launch_elastic(source, "-np", 3, "--min-np", 2).finish()
    assert job.column("end", "halves") == [([0, 0],)] * 2


RESUMING = """
    class Fragile(hvdlib.elastic.ObjectState):
        def sync(self):
            fail("sync")
            super().sync()

    def fail(where):
        if where == WHERE and NUMBER == VICTIM:
            die() if HOW == "kill" else 1 / 0

    if WHERE == "init" and NUMBER == VICTIM:
        from hvdlib._bootstrap.mesh import Mesh
        Mesh.connect = lambda *_: die()
    hvdlib.init()
    state = Fragile(step=0)
    if WHERE == "second load":
        hvdlib.elastic.run(lambda state: None)(state)
    if hvdlib.rank() == 0:
        state.step = 1000
    fail("load"), fail("second load")

    @hvdlib.elastic.run
    def train(state):
        fail("function")
        hvdlib.barrier()
        log("trained", step=state.step)

    train(state)
"""


@pytest.mark.parametrize(
    ("where", "how", "status"),
    [
        ("load", "kill", 137),
        ("load", "raise", 1),
        ("sync", "kill", 137),
        ("second load", "kill", 137),
    ],
)
def test_a_checkpoint_that_only_the_lost_rank_0_had_fails_the_job(
    launch_elastic, where, how, status
):
    source = f"    VICTIM, WHERE, HOW = 0, {where!r}, {how!r}" + RESUMING
    job = launch_elastic(source, "-np", 2, "--min-np", 1).finish(status)
    assert job.events("trained") == []
    assert "rank 0 was lost before the first sync" in job.output.splitlines()[-1]


@pytest.mark.parametrize(("victim", "where"), [(0, "init"), (1, "load"), (0, "function")])
def test_a_checkpoint_that_is_held_or_can_be_loaded_is_resumed(launch_elastic, victim, where):
    source = f"    VICTIM, WHERE, HOW = {victim}, {where!r}, 'kill'" + RESUMING
    env = clean_environment(HVDLIB_BACKEND="tcp")
    job = launch_elastic(source, "-np", 2, "--min-np", 1, env=env).finish()
    assert job.column("trained", "worker", "step") == [(1 - victim, 1000)]


def test_a_death_during_init_does_not_cost_the_start_timeout(launch_elastic):
    source = """
        if NUMBER == 2:
            from hvdlib._bootstrap.mesh import Mesh
            Mesh.connect = lambda *_: die()
        hvdlib.init()
        hvdlib.elastic.run(lambda state: log("end"))(hvdlib.elastic.ObjectState())
    """
    job = launch_elastic(source, "-np", 3, "--min-np", 2, "--start-timeout", 0).finish()
    assert sorted(job.column("end", "worker", "size")) == [(0, 2), (1, 2)]


def test_there_is_a_rank_0_after_the_function_though_it_died_at_the_end(launch_elastic):
    source = """
        hvdlib.init()
        if NUMBER == 0:
            from hvdlib._bootstrap.membership_client import MembershipClient
            MembershipClient.agree_to_finish = lambda _: die()
        log("end", result=hvdlib.elastic.run(lambda _: hvdlib.size())(hvdlib.elastic.ObjectState()))
    """
    job = launch_elastic(source, "-np", 2, "--min-np", 1).finish()
    assert job.column("end", "worker", "rank", "result") == [(1, 0, 1)]


def test_process_sets_come_back_when_they_can(launch_elastic):
    source = """
        low, high = hvdlib.ProcessSet([0, 1]), hvdlib.ProcessSet([1, 2])
        hvdlib.init(process_sets=[high])
        hvdlib.add_process_set(low)
        state = hvdlib.elastic.ObjectState(has_shrunk=False)

        def use(each):
            try:
                one = np.ones(1)
                included = each.included()
                total = hvdlib.allreduce(one, op=hvdlib.Sum, process_set=each) if included else [0]
                return [each.process_set_id, int(total[0])]
            except ValueError as error:
                return str(error)

        @hvdlib.elastic.run
        def train(state):
            own = hvdlib.add_process_set([hvdlib.size() - 1])
            log("sets", low=use(low), high=use(high), own=use(own), later=state.has_shrunk)
            hvdlib.barrier()
            if not state.has_shrunk:
                if hvdlib.size() == 3:
                    list_hosts("localhost:2")
                    await_size(state, 2)
                state.has_shrunk = True
                list_hosts("localhost:3")
                await_size(state, 3)

        train(state)
    """
    job = launch_elastic(source, "-np", 3, "--min-np", 1, *DISCOVERY, hosts="localhost:3").finish()
    rows = job.column("sets", "rank", "low", "high", "own")
    whole = [(0, [2, 2], [1, 0], [3, 0]), (1, [2, 2], [1, 2], [3, 0]), (2, [2, 0], [1, 2], [3, 1])]
    assert sorted(rows[:3]) == sorted(rows[5:]) == whole
    for rank, low, high, own in rows[3:5]:
        assert (low, own) == ([2, 2], [4, rank])
        assert "cannot exist now that the job has 2 rank(s)" in high


def test_a_late_worker_cannot_invent_a_process_set(launch_elastic):
    source = """
        hvdlib.init()
        try:
            hvdlib.add_process_set([hvdlib.size() - 1])
        except ValueError as error:
            log("refused", text=str(error))

        @hvdlib.elastic.run
        def train(state):
            list_hosts("localhost:3")
            await_size(state, 3)

        train(hvdlib.elastic.ObjectState())
    """
    job = launch_elastic(source, "-np", 2, *DISCOVERY, hosts="localhost:2").finish()
    [(worker, text)] = job.column("refused", "worker", "text")
    assert worker == 2
    assert "no process set of ranks [2]" in text


def test_hosts_are_added_and_lost(launch_elastic, make_hosts):
    hosts = make_hosts(3, ssh=True)
    source = """
        hvdlib.init()
        state = hvdlib.elastic.ObjectState(sizes=[])

        @hvdlib.elastic.run
        def train(state):
            total = hvdlib.allreduce(np.ones(1 << 18), op=hvdlib.Sum)
            state.sizes.append([hvdlib.cross_size(), *np.unique(total).tolist()])
            if len(state.sizes) == 1:
                list_hosts("host0\\nhost1:2\\nhost2")
                await_size(state, 4)
            state.commit()
            if len(state.sizes) == 2:
                log("whole")
                await_size(state, 2)

        train(state)
        log("end", sizes=state.sizes, host=os.uname()[1])
    """
    flags = ["-np", 1, *DISCOVERY, "--gloo-timeout-seconds", 5]
    env = hosts.environment(clean_environment())
    job = launch_elastic(
        source, *flags, hosts="host0", env=env, wrap=lambda c: hosts[0].command(*c)
    )
    job.await_events("whole", 4)
    hosts[1].kill()
    sizes = [[1, 1], [3, 4], [2, 2]]
    assert sorted(job.finish().column("end", "host", "sizes")) == [
        ("host0", sizes),
        ("host2", sizes),
    ]
