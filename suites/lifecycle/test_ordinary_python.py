"""This suite's programs must end as a user's do, whatever shortcuts other suites take."""

import subprocess
import sys

import pytest

from lifecycle.whole_jobs import clean_environment

pytestmark = pytest.mark.ranks(1)

PROGRAM = """
class Cycle:
    def __del__(self):
        print("finalised")

cycle = Cycle()
cycle.itself = cycle
"""


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, "finalised\n"), ({"TEST_ORDINARY_PYTHON": 0}, "")]
)
def test_cycles_are_finalised_at_exit(variables, expected):
    env = clean_environment(**variables)
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True) == expected
