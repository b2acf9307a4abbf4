"""Dividing what is left of an epoch among the ranks that there are."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from hvdlib._queries import rank, size


class ElasticSampler(Sampler[int]):
    """An epoch has one order, of which the ranks take turns, so the batches that all ranks have
    finished are its first `processed_num` samples, however many ranks there were.

    What is left is padded, from its own start, to a multiple of the number of ranks.
    """

    # These have their defaults here because older pickles lack them.
    # The epoch and count to go on from, between a sync and the next recorded batch. Iterating
    # does not end that time, since a program may look at batches without training on them.
    _resume_at: tuple[int, int] | None = None
    _was_set = False
    _reuses_epochs = False  # The program gives one number to several passes.

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, unless it is the one that is about to be resumed."""
        if self._resume_at is not None and epoch == self._resume_at[0]:
            self.epoch, self.processed_num = self._resume_at
        else:
            if self.processed_num and self._resume_at is None:
                self._reuses_epochs = epoch == self.epoch
            self.epoch, self.processed_num = epoch, 0
        self._was_set = True
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that every rank has trained on one more batch of this size."""
        self.processed_num += batch_size * size()
        self._resume_at = None
        self._reuses_epochs |= not self._was_set

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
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
        if self._reuses_epochs and not self.num_samples:
            self._resume_at = None  # No batch will be recorded, and the next pass is a new one.
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(int(self.seed + self.epoch)).shuffle(order)
        left = order[self.processed_num :]
        turns = range(self.rank, self.total_size, self.num_replicas)
        return iter([left[turn % len(left)] for turn in turns])

    def __len__(self) -> int:
        return self.num_samples

    def _resume(self) -> None:
        self._resume_at = self.epoch, self.processed_num
