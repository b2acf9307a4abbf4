"""Dividing what is left of an epoch among the ranks that there are."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from hvdlib import _native
from hvdlib._core.queries import rank, size


class ElasticSampler(Sampler[int]):
    """A sampler that divides what is left of an epoch among the current ranks.

    Put it in a `TorchState`, call `set_epoch` before each epoch, and call `record_batch` after
    each step. An epoch has one order, in which the ranks take turns. So the finished batches are
    its first `processed_num` samples, however many ranks there were.

    What is left is padded, from its own start, to a multiple of the number of ranks. Each sample
    is therefore seen once, except that fewer samples than there are ranks are seen twice.

    A resumed epoch may have no batch left, so peek at one with `next(iter(loader), None)`.

    Args:
        dataset: Anything with a length.
        shuffle: Whether each epoch has a random order.
        seed: Decides that order, together with the epoch. It must be the same on all ranks.
    """

    # These have their defaults here because older pickles lack them.
    # The epoch and count to go on from, between a sync and the next recorded batch. Iterating
    # does not end that time, since a program may look at batches without training on them.
    _resume_at: tuple[int, int] | None = None
    # An epoch that is resumed at its end gets no batch recorded, and the next pass may have the
    # same number. That pass has begun when a line iterates again after `set_epoch`.
    _lines_since_set: frozenset[str] = frozenset()
    _lines_before_set: frozenset[str] = frozenset()

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch from its beginning, unless it is the epoch that is being resumed.

        That epoch keeps its progress, even if the program has looked at batches without recording
        them.
        """
        if self._resume_at is not None and epoch == self._resume_at[0]:
            self.epoch, self.processed_num = self._resume_at
        else:
            self.epoch, self.processed_num = epoch, 0
        self._lines_before_set |= self._lines_since_set
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has trained on `batch_size` more samples. It ignores the index."""
        self.processed_num += batch_size * size()
        self._resume_at = None

    def state_dict(self) -> dict[str, int]:
        """Returns the sampler's progress: `epoch` and `processed_num`."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Goes on from the progress that `state_dict` returned."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        if self._resume_at is not None:
            self._resume_at = self.epoch, self.processed_num
        self.reset()

    def reset(self) -> None:
        """Divides the samples that are not yet processed among the current ranks."""
        self.num_replicas, self.rank = size(), rank()
        left = max(0, len(self.dataset) - self.processed_num)
        self.num_samples = -(-left // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        self.reset()
        if self._resume_at is not None and not self.num_samples:
            line = _native.call_site()
            self._lines_since_set |= {line}
            if line in self._lines_before_set:
                self._resume_at, self.processed_num = None, 0
                self.reset()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(int(self.seed + self.epoch)).shuffle(order)
        left = order[self.processed_num :]
        turns = range(self.rank, self.total_size, self.num_replicas)
        return iter([left[turn % len(left)] for turn in turns])

    def __len__(self) -> int:
        return self.num_samples


def mark_resume_point(sampler: ElasticSampler) -> None:
    """From now on, `set_epoch` of the current epoch goes on from the current count."""
    vars(sampler).update(
        _resume_at=(sampler.epoch, sampler.processed_num),
        _lines_since_set=frozenset(),
        _lines_before_set=frozenset(),
    )
