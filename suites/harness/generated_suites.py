"""Random suites for pytest and mpi4py alone, each with a known and repeatable ending.

A suite is made of pieces. In one, `$n` is the job's size, `$a` and `$b` are different ranks,
`$where` is a condition on the rank or the size, `$uses` asks for some of the suite's collective
fixtures, and `<<x|y>>` is x or y. What follows `# conftest` goes to that file.

Any mixture keeps its collectives in the same order on all ranks, because a test that only some
ranks reach does not communicate, unless its own piece makes up for it. Exactly the tests named
`test_broken...` fail.
"""

import random
import re
from dataclasses import dataclass
from string import Template
from textwrap import dedent

JOB = """\
import unittest
import pytest
from mpi4py import MPI
COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
LARGE = 1 << 22
def together(label): assert COMM.allgather(label) == [label] * SIZE
"""
CONFTEST = """\
def pytest_runtest_call(item):
    with open(f"called-{RANK}-of-{SIZE}", "a") as file: print(item.name, file=file)
"""

FIXTURE = """
    @pytest.fixture(scope="{scope}"{options})
    def {name}({self}request):
        label = "{name}", getattr(request, "param", None)
        together(("set up", label))
        yield
        together(("tear down", label))
"""
USERS = """
    class Test_{name}:{fixture}
        $uses
        def test_{name}_1(self, {argument}): together("{name} 1")
        def test_{name}_2(self, {argument}): pass
"""
SCOPES = ["function", "class", "module", "package", "session"]
STYLES = {"plain": "", "autouse": ", autouse=True", "parametrised": ", params=[1, SIZE]"}

SERVER = """
    def serve_{scope}():
        while (job := COMM.recv(source=0, tag=1)) is not None: COMM.send(job + RANK, 0, tag=2)
    @pytest.fixture(scope="{scope}")
    def {scope}_workers():
        early = <<True|True|False>>
        if RANK and early: serve_{scope}(); <<pass|pytest.skip("a worker")>>
        yield range(1, SIZE) if RANK == 0 else []
        if RANK and not early: serve_{scope}()
        for worker in range(1, SIZE) if RANK == 0 else []: COMM.send(None, worker, tag=1)
    @pytest.mark.parametrize("job", [10, 20])
    def test_served_in_{scope}(job, {scope}_workers):
        for worker in {scope}_workers:
            assert COMM.sendrecv(job, worker, 1, source=worker, recvtag=2) == job + worker
"""

PIECES = {
    "skip": """
        $uses
        def test_skip():
            together("skip")
            if $where: pytest.skip("not here")""",
    "skip in a fixture": """
        @pytest.fixture(scope="<<function|module>>")
        def picky():
            if $where: pytest.skip("not here")
        def test_picky(picky): assert not $where""",
    "skipif": """
        @pytest.mark.skipif($where, reason="not here")
        def test_skipif(): assert not $where""",
    "skipif before a collective fixture": """
        @pytest.fixture(scope="module")
        def late(): together("late"); yield; together("late ends")
        @pytest.mark.skipif(RANK == $a, reason="not here")
        def test_asks_first(late): pass
        def test_asks_second(late): together("second")""",
    "module skip": """
        if $where: pytest.skip("not here", allow_module_level=True)
        def test_module_skip(): assert not $where""",
    "importorskip": """
        pytest.importorskip("absent" if $where else "os")
        def test_importorskip(): assert not $where""",
    "xfail": """
        @pytest.mark.xfail(<<True|$where>>, reason="known", strict=False)
        $uses
        def test_xfail(): together("xfail"); assert not $where""",
    "strict xfail": """
        @pytest.mark.xfail($where, reason="known", strict=True)
        $uses
        def test_strict(): together("strict"); assert not $where""",
    "imperative xfail": """
        def test_imperative():
            if $where: pytest.xfail("known")""",
    "parameters by rank": """
        @pytest.mark.parametrize("x", [RANK, RANK + 10]<<|, ids=["low", "high"]>>)
        $uses
        def test_own_value(x): together(x - RANK)""",
    "parameters by size": """
        @pytest.mark.parametrize("root", range(SIZE)<<|, ids=lambda root: f"{root}of{SIZE}">>)
        $uses
        def test_root(root): assert COMM.bcast(RANK, root) == root""",
    "ids by rank": """
        @pytest.mark.parametrize("x", "pq", ids=lambda x: f"{x}-rank{RANK}")
        $uses
        def test_own_id(x): together(x)""",
    "lists of different length": """
        @pytest.mark.parametrize("x", range(<<RANK|RANK + 1|SIZE - RANK>>))
        def test_ragged(x): assert x < SIZE""",
    "defined": """
        if $where:
            def test_defined(): assert $where""",
    "unittest": """
        $uses
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls): together("setUpClass")
            @classmethod
            def tearDownClass(cls): together("tearDownClass")
            def tearDown(self): together("tearDown")
            def test_case(self): self.assertEqual(COMM.allreduce(1), $n)
            def test_case_skips(self):
                if $where: self.skipTest("not here")""",
    "passive target": """
        @pytest.fixture(scope="<<function|module>>")
        def window():
            memory = bytearray(8)
            window = MPI.Win.Create(memory, comm=COMM)
            yield window
            window.Free()
            assert RANK != $b or memory == b"12345678"
        def test_put(window):
            if RANK == $a: window.Lock($b); window.Put(b"12345678", $b); window.Unlock($b)""",
    "send completed by a fixture": """
        @pytest.fixture
        def receiver():
            posted = <<None|RANK == $b and COMM.Irecv(bytearray(LARGE), $a, 3)>>
            yield
            if RANK == $b: posted.Wait() if posted else COMM.Recv(bytearray(LARGE), $a, 3)
        def test_send(receiver):
            if RANK == $a: COMM.<<Send|Ssend>>(bytes(LARGE), $b, 3)""",
    "receive in the next test": """
        def test_sends():
            if RANK == $a: COMM.Send(bytes(LARGE), $b, 4)
        def test_receives():
            if RANK == $b: COMM.Recv(bytearray(LARGE), $a, 4)""",
    **{f"workers in a {s}": SERVER.format(scope=s) for s in ("function", "module", "session")},
    "configure": """
        def test_configured(pytestconfig): assert pytestconfig.place == (RANK, $n)
        # conftest
        def pytest_configure(config): config.place = RANK, <<SIZE|COMM.allreduce(1)>>""",
    "size asserted at import": """
        # conftest
        assert SIZE == $n""",
    "ignore_collect": """
        def test_not_ignored(): assert not $where
        # conftest
        def pytest_ignore_collect(collection_path):
            if collection_path.stem.endswith("ignore_collect") and $where: return True""",
    "collect_ignore": """
        def test_not_listed(): assert not $where
        # conftest
        collect_ignore = ["$path"] if $where else []""",
    "generate_tests": """
        def test_generated(made): assert made < 2 or $where
        # conftest
        def pytest_generate_tests(metafunc):
            if "made" in metafunc.fixturenames:
                metafunc.parametrize("made", [1, 2] if $where else [1])""",
    "collection_modifyitems": """
        def test_modified(): assert not $where
        def test_swapped_1(): pass
        def test_swapped_2(): pass
        # conftest
        def pytest_collection_modifyitems(items):
            if $where:
                at = [item.name for item in items].index("test_modified")
                <<pass|items[at + 1], items[at + 2] = items[at + 2], items[at + 1]>>
                <<del items[at]|items[at].add_marker(pytest.mark.skip("not here"))>>""",
    "runtest_setup": """
        def test_hooked(): assert not $where
        # conftest
        def pytest_runtest_setup(item):
            if item.name == "test_hooked" and $where: pytest.skip("not here")""",
    "makereport": """
        def test_mended(): assert not $where
        # conftest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            if item.name == "test_mended" and $where:
                report.outcome, report.longrepr = "passed", None
            return report""",
    "logreport": """
        def test_logged(): pass
        def test_reads_the_log(): assert MPI.logged == [(RANK, "passed")] * 3
        # conftest
        MPI.logged = []
        def pytest_runtest_logreport(report):
            if report.nodeid.endswith("test_logged"): MPI.logged.append((RANK, report.outcome))""",
    "sessionfinish": """
        def test_broken_but_forgiven(): assert RANK != $a
        # conftest
        def pytest_sessionfinish(session):
            if RANK == $a and session.testsfailed == 1: session.exitstatus = 0""",
    "terminal_summary": """
        # conftest
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.line(f"{COMM.allreduce(1)} ranks")""",
}
OWN_MODULE = {"module skip", "importorskip", "ignore_collect", "collect_ignore"}
OWN_MODULE |= {"workers in a module", "workers in a session"}

BUGS = {
    "set-up fails": """
        @pytest.fixture(scope="<<function|module|session>>")
        def faulty(): assert RANK != $a
        def test_broken(faulty): pass""",
    "call fails": """
        $uses
        def test_broken(): together("broken"); assert RANK != $a""",
    "teardown fails": """
        @pytest.fixture
        def faulty(): yield; together("faulty"); assert RANK != $a
        $uses
        def test_broken(faulty): pass""",
    "failure behind a skip": """
        @pytest.mark.skipif(<<False|RANK == $a>>, reason="not here")
        def test_broken():
            if RANK == $a: pytest.skip("not here")
            assert RANK != $b""",
    "failure behind an xfail": """
        @pytest.mark.xfail(RANK == $a, reason="known")
        def test_broken():
            if RANK == $a: <<assert False|pytest.xfail("known")>>
            assert RANK != $b""",
    "strict xpass": """
        @pytest.mark.xfail(reason="known", strict=True)
        def test_broken(): assert RANK == $a""",
    "broken at this size": """
        if <<True|SIZE == $n>>:
            @pytest.mark.skipif(SIZE != $n, reason="not here")
            def test_broken(): assert False""",
    "broken for one rank's parameter": """
        @pytest.mark.parametrize("x", <<[RANK]|range(RANK + 1)>>)
        def test_broken(x): assert x != SIZE - 1""",
    "exit-status gate": """
        # conftest
        @pytest.hookimpl(specname="pytest_sessionfinish", trylast=True)
        def pytest_gate(session):
            if SIZE == $n and RANK == $a: session.exitstatus = <<1|7>>""",
    "deadlock behind a skip": """
        @pytest.mark.skipif(<<False|RANK == $a>>, reason="not here")
        def test_stuck():
            if RANK == $a: pytest.<<skip|skip|xfail>>("not here")
            COMM.recv(source=$a, tag=5)""",
    "deadlock behind a failure": """
        def test_stuck():
            assert RANK != $a
            COMM.recv(source=$a, tag=5)""",
}


def fixture_piece(scope, style):
    """Tests, and a fixture that is collective in set-up and teardown."""
    name = f"{style}_{scope}"
    # An autouse fixture that is set up again and again must not meet a test that some ranks lack.
    in_class = style == "autouse" and scope in ("function", "class")
    fixture = FIXTURE.format(
        scope=scope, options=STYLES[style], name=name, self="self, " * in_class
    )
    argument = "" if style == "autouse" else name
    inner = fixture.replace("\n", "\n    ").rstrip() * in_class
    users = USERS.format(name=name, fixture=inner, argument=argument)
    if in_class:
        return users
    return fixture + users if name == "autouse_module" else f"{users}    # conftest{fixture}"


FIXTURES = {f"{style} {scope}": fixture_piece(scope, style) for scope in SCOPES for style in STYLES}
PIECES |= FIXTURES
FEATURES = {
    name + basis
    for name, text in (PIECES | BUGS).items()
    for basis in ((" by rank", " by size") if "$where" in text else ("",))
}


@dataclass
class Suite:
    seed: int
    size: int
    files: dict
    pieces: set
    features: set
    bug: str | None

    @property
    def ending(self):
        return "pass" if not self.bug else "hang" if "deadlock" in self.bug else "fail"

    @property
    def broken(self):
        return set(re.findall(r"def (test_broken\w*)", "".join(self.files.values())))

    def __str__(self):
        title = f"TEST_SEED={self.seed}: {self.size} ranks, planted bug: {self.bug}"
        return "\n".join([title, *(f"# ---- {path}\n{text}" for path, text in self.files.items())])


def arrange(rng, names):
    """The pieces of each module, by its path. pytest runs them in this order."""
    packaged = [name for name in names if name.endswith(" package")]
    modules = {"test_3_package/test_0.py": packaged} if packaged else {}
    folders = ["", "test_3_package/"] if packaged else [""]
    for name in names:
        if name == "workers in a session":  # They are not free for anything else afterwards.
            modules["test_9_workers.py"] = [name]
        elif name not in packaged:
            suffix = "_" + name.replace(" ", "_") if name in OWN_MODULE else ""
            path = f"{rng.choice(folders)}test_{rng.choice('124')}{suffix}.py"
            modules.setdefault(path, []).append(name)
    for pieces in modules.values():  # All ranks set up a module's autouse fixture in one test.
        pieces.sort(key=lambda name: name != "autouse module")
    return dict(sorted(modules.items()))


def generate(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 3])
    bug = rng.choice(list(BUGS)) if rng.random() < 0.5 else None
    names = rng.sample(list(PIECES), rng.randint(4, 20))
    pieces, features = set(names), set()
    if bug:
        names.insert(rng.randint(0, len(names)), bug)
    shared = [n.replace(" ", "_") for n in names if n.startswith("plain") and "package" not in n]
    files = {"conftest.py": CONFTEST, "test_5.py": "def test_all(): together('all')\n"}

    for path, module in arrange(rng, names).items():
        for name in module:
            a, b = rng.sample(range(size), 2)
            text = dedent((PIECES | BUGS)[name])
            by_rank = rng.random() < 0.5
            features.add(name + (" by rank" if by_rank else " by size") * ("$where" in text))
            subject = ("RANK", a) if by_rank else ("SIZE", rng.choice([1, size]))
            where = "({} {op} {})".format(*subject, op=rng.choice(["==", "!="]))
            used = rng.sample(shared, rng.randint(0, len(shared)))
            uses = f"@pytest.mark.usefixtures({repr(used)[1:-1]})"
            text = text if used else re.sub(r" *\$uses\n", "", text)
            text = re.sub(r"<<(.*?)>>", lambda match: rng.choice(match[1].split("|")), text)
            text = Template(text).substitute(n=size, a=a, b=b, where=where, uses=uses, path=path)
            conftest = "test_3_package/conftest.py" if name.endswith(" package") else "conftest.py"
            for target, part in zip((path, conftest), text.split("# conftest"), strict=False):
                if part.strip():
                    files[target] = f"{files.get(target, '')}\n{part.strip()}\n"

    files = {path: f"from job import *\n{text}" for path, text in sorted(files.items())}
    if any("/" in path for path in files):
        files["test_3_package/__init__.py"] = ""
    return Suite(seed, size, {"job.py": JOB} | files, pieces, features, bug)
