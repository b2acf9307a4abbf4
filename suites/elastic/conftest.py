import pytest

from elastic.elastic_job import ElasticJob
from hosts.conftest import make_hosts

__all__ = ["make_hosts"]


@pytest.fixture
def launch_elastic(launch):
    return lambda *args, **options: launch.add(ElasticJob(launch.folder, *args, **options))
