"""The manual's table: python suites/harness/corpus/table.py mpi (or torch)

It runs the corpus on three ranks of the MPI beside this Python, or on Gloo: with hvdtest, and with
plain pytest, for which each erroneous program is a job of its own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from listing import batches, copy_to
from pairs import KINDS

from _hvdbase.launchers import OPEN_MPI_DEFAULTS, find_mpirun

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:anyio"]
ENV = OPEN_MPI_DEFAULTS | os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# A plain run that lasts this long counts as hanging. torch takes seconds to import.
SECONDS = {"mpi": 6, "torch": 20}


def run(command, folder, seconds):
    limited = [shutil.which("timeout"), "--kill-after=10", str(seconds), *command]
    quiet = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    return subprocess.run(limited, cwd=folder, env=ENV, **quiet).returncode


def checked(programs, folder):
    """Each test's failure, which is empty if it passed."""
    reports = {}
    for arguments, _ in batches(programs):
        (junit := folder / "report.xml").unlink(missing_ok=True)
        command = [find_mpirun(), "-np", "3", sys.executable, *PYTEST, f"--junitxml={junit}"]
        run([*command, *arguments], folder, 600)
        for case in ElementTree.parse(junit).iter("testcase"):
            verdicts = [child for child in case if child.tag in ("failure", "error", "skipped")]
            reports[case.get("name")] = "".join(f"{each.tag}\n{each.text}" for each in verdicts)
    return reports


def plain(library, program, folder):
    launcher = [find_mpirun(), "-np", "3", sys.executable]
    if library == "torch":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
        launcher += ["--master-addr=127.0.0.1", "--monitor-interval=0.1"]
    command = [*launcher, *PYTEST, "-p", "no:hvdtest", f"{program.file}::{program.wrong}"]
    status = run(command, folder, SECONDS[library])
    return {0: "passed", 124: "hung", 137: "hung", -9: "hung"}.get(status, "failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=SECONDS)
    library = parser.parse_args().library
    with tempfile.TemporaryDirectory() as scratch:
        programs = copy_to(folder := Path(scratch), library)
        reports = checked(programs, folder)
        columns = ("caught", "missed", "failed", "hung", "passed")
        print(f"{'':<14}{'hvdtest':>16}{'plain pytest':>24}")
        print(f"{'':<14}" + "".join(f"{column:>8}" for column in columns))
        for kind in KINDS:
            counts = Counter()
            for program in (each for each in programs if each.kind == kind):
                is_caught = program.is_explained_by(reports.get(program.wrong, ""))
                counts.update(
                    ["caught" if is_caught else "missed", plain(library, program, folder)]
                )
            print(f"{kind:<14}" + "".join(f"{counts[column]:>8}" for column in columns), flush=True)
    alarms = [each.right for each in programs if reports.get(each.right) != ""]
    print(f"{len(alarms)} false alarms in {len(programs)} correct programs", *alarms, sep="\n")


if __name__ == "__main__":
    main()
