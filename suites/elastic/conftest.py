import contextlib

import pytest

from elastic.elastic_job import ElasticJob
from hosts.conftest import make_hosts

__all__ = ["make_hosts"]


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(ElasticJob(tmp_path, *args, **options))
