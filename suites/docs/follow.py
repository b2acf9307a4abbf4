"""Does what a page tells its reader to do.

`python -m docs.follow PATH PAGE...` does so with the commands on that search path.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from docs.pages import CHECKOUT, Command, File, missing_lines, read_examples
from jobs.job import clean_environment, run_job

TIMEOUT = 600


def follow(page, folder, path):
    """Raises AssertionError at the first example that does not do what the page says."""
    examples = read_examples(page.read_text())
    shutil.copytree(CHECKOUT / "examples", folder / "examples")
    env = clean_environment(PATH=path)
    del env["PYTHONPATH"]
    for step in examples.steps:
        if isinstance(step, File):
            (folder / step.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / step.name).write_text(step.text)
        else:
            _run(page, step, folder, env)
    for program in examples.programs:
        # Its line numbers are the page's.
        (folder / "fragments.py").write_text(program.source)
        _run(
            page, Command(1, f"hvdrun -np {program.ranks} python fragments.py", False), folder, env
        )


def _run(page, command, folder, env):
    words = ["/bin/bash", "-o", "pipefail", "-c", command.text]
    done = run_job(words, cwd=folder, env=env, timeout=TIMEOUT, start_new_session=True)
    output = done.stdout + "\n" + done.stderr
    where = f"{page.name}:{command.line}: {command.text}"
    assert bool(done.returncode) == command.fails, f"{where}\nexit {done.returncode}\n{output}"
    missing = missing_lines(command.shown, output)
    assert not missing, f"{where}\ndid not print {missing}, but\n{output}"


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            follow(Path(name), Path(scratch), sys.argv[1])
        print(f"{name}: every example holds")
