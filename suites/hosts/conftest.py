import contextlib

import pytest

from hvdtest import HostsUnavailableError, simulated_hosts


@pytest.fixture
def make_hosts():
    """`simulated_hosts` for the length of the test, which is skipped where there can be none."""
    with contextlib.ExitStack() as stack:

        def make(count=2, **options):
            try:
                return stack.enter_context(simulated_hosts(count, **options))
            except HostsUnavailableError as error:
                pytest.skip(f"cannot simulate hosts: {error}")

        yield make
