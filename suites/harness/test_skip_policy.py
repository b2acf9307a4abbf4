"""In this project's suites, and only there, a skip that nobody has listed fails the run."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks(1)

SUITES = Path(__file__).parents[1]
UNEXPECTED = """
    import pytest

    @pytest.mark.skip(reason="later")
    def test_marked(): pass

    @pytest.mark.ranks(2)
    def test_on_one_rank(world):
        if world.rank == 1:
            pytest.skip("later")

    def test_condition_that_does_not_hold(monkeypatch):
        monkeypatch.setenv("TEST_HUGE_TENSORS", "1")
        pytest.skip("needs 9 GiB")
"""


@pytest.fixture
def with_policy(project, monkeypatch):
    """The project has the suites' own conftest file."""
    monkeypatch.delenv("TEST_HUGE_TENSORS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(SUITES), prepend=os.pathsep)  # For what it imports.
    project.write(**{n: (SUITES / f"{n}.py").read_text() for n in ("conftest", "skip_policy")})
    return project


def test_an_unexpected_skip_fails_the_run(with_policy, np):
    with_policy.write(UNEXPECTED)
    run = with_policy.run(np=np)
    assert run.status == 1
    assert list(run.outcomes.values()) == ["error", "failed", "failed"]
    assert "unexpected skip: later" in run["test_on_one_rank"].text


def test_a_skipped_module_fails_the_run(with_policy, np):
    with_policy.write("import pytest; pytest.importorskip('absent')", test_b="def test_b(): pass")
    run = with_policy.run(np=np)
    assert run.status == 2
    assert "unexpected skip: could not import 'absent'" in run.out


def test_expected_skips_and_xfails_pass(with_policy, np):
    with_policy.write("""
        import pytest, skip_policy

        def test_listed(): pytest.skip("needs 9 GiB")

        @pytest.mark.gpu
        def test_gpu(monkeypatch):
            monkeypatch.setattr(skip_policy, "_has_no_gpu", lambda: True)
            pytest.skip("any reason")

        @pytest.mark.xfail
        def test_xfail(): assert False
    """)
    run = with_policy.run(np=np)
    assert (run.status, list(run.outcomes.values())) == (0, ["skipped", "skipped", "xfailed"])


def test_other_projects_may_skip(project):
    project.write(UNEXPECTED)
    run = project.run()
    assert (run.status, set(run.outcomes.values())) == (0, {"skipped"})
