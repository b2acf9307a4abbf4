"""Elastic training for PyTorch, with the API of `horovod.torch.elastic`."""

from hvdlib.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hvdlib.torch.elastic.sampler import ElasticSampler
from hvdlib.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]
