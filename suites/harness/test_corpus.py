"""The checker explains each erroneous program of the corpus, and passes each correct one."""

import pytest

from harness.corpus.listing import batches, copy_to

pytestmark = pytest.mark.ranks(1)

LIBRARIES = pytest.mark.parametrize(
    ("library", "backend"), [("mpi", ""), ("torch", "gloo"), ("torch", "hvdlib")]
)


@LIBRARIES
def test_errors_are_explained_and_cost_no_rank(project, monkeypatch, library, backend):
    """Under a launcher, a lost rank would end the run."""
    monkeypatch.setenv("CORPUS_BACKEND", backend)
    for arguments, programs in batches(copy_to(project.path, library)):
        run = project.run(*arguments, np=3)
        pairs = [program for program in programs if program.kind]
        expected = {program.right: "passed" for program in programs}
        assert run.outcomes == expected | {program.wrong: "failed" for program in pairs}
        assert [p.name for p in pairs if not p.is_explained_by(run[p.wrong].text)] == []


@LIBRARIES
def test_correct_programs_pass_under_seeds_and_strict_checks(
    project, monkeypatch, library, backend
):
    monkeypatch.setenv("CORPUS_BACKEND", backend)
    programs = copy_to(project.path, library)
    # Those with a rank or a thread that sleeps for seconds are left to the test above.
    selection = ["-k", "not wrong and not slow and not thread_sends and not compiled"]
    files = sorted({program.file for program in programs if "compiled" not in program.file})
    run = project.run("--ranks-seeds=3", "--ranks-check=strict", *selection, *files)
    assert len(run.outcomes) > 2 * len(programs)
    assert {name for name, outcome in run.outcomes.items() if outcome != "passed"} == set()


def test_sends_that_need_buffering_pass_by_default(project):
    programs = [each for each in copy_to(project.path, "mpi") if each.kind == "buffering"]
    run = project.run(*(f"{each.file}::{each.name}" for each in programs))
    assert list(run.outcomes.values()) == ["passed"] * 2 * len(programs) != []
