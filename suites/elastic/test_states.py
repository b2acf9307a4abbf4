"""States and the sampler within a job of fixed size."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

import hvdlib
import hvdlib.torch
from hvdlib.torch.elastic import ElasticSampler, TorchState
from hvdlib.torch.elastic import state as handlers

pytestmark = pytest.mark.ranks(2)


def test_a_run_restores_a_deep_copy_and_keeps_its_process_sets(hvd):
    calls, first = [], hvd.add_process_set([0])
    state = hvd.elastic.ObjectState(seen=[hvd.rank()])
    state.register_reset_callbacks([lambda: calls.append("reset")])

    @hvd.elastic.run
    def train(state, extra):
        calls.append(list(state.seen))
        state.seen.append(len(calls))
        if len(calls) == 1:
            raise hvd.HorovodInternalError
        if len(calls) == 3:
            if hvd.rank() == 1:
                state.on_hosts_updated(0, 0)
            state.check_host_updates()
        return extra, first.size()

    assert train(state, extra="x") == ("x", 1)
    assert calls == [[0], "reset", [0], "reset", [0, 3]]


@pytest.mark.parametrize("backend", ["shm"])
class TestOnOneBackend:
    def test_a_lasting_failure_comes_out(self, hvd):
        calls = []

        def train(state):
            calls.append(hvd.allreduce(np.ones(1), op=hvd.Sum)[0])
            raise hvd.HorovodInternalError("always")

        with pytest.raises(hvd.HorovodInternalError, match="always"):
            hvd.elastic.run(train)(hvd.elastic.ObjectState())
        assert calls == [2] * 4

    def test_bad_arguments(self, hvd):
        with pytest.raises(TypeError, match="elastic state"):
            hvd.elastic.run(print)({})
        for kind in (hvd.elastic.ObjectState, TorchState):
            with pytest.raises(ValueError, match="'sync' is a method"):
                kind(sync=1)
        with pytest.raises(TypeError, match="callable"):
            TorchState().register_reset_callbacks([1])

    def test_torch_objects_are_restored_and_synced_in_place(self, hvd):
        def build(seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
            return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step(model, optimizer, scheduler):
            model(torch.arange(12.0).view(4, 3)).pow(3).sum().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        def summary(model, optimizer, scheduler):
            rates = optimizer.param_groups[0]["lr"], scheduler.last_epoch
            return model.state_dict(), optimizer.state_dict()["state"], rates

        own, root = build(hvd.rank()), build(0)
        for _ in range(1 - hvd.rank()):
            step(*own)
        step(*root)
        state = TorchState(*own[:2], scheduler=own[2], epoch=hvd.rank())
        state.sync()
        for _ in range(2):
            state.epoch += 1
            step(*own)
            own[0](torch.randn(4, 3)).pow(3).sum().backward()
            state.restore()
            assert (state.model, state.optimizer, state.scheduler, state.epoch) == (*own, 0)
            torch.testing.assert_close(summary(*own), summary(*root), rtol=0, atol=0)
        step(*own)
        step(*root)
        torch.testing.assert_close(summary(*own), summary(*root), rtol=0, atol=0)

    def test_a_scaler_unscales_again_after_a_failed_step(self, hvd):
        weight, scaler = torch.nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
        optimizer = hvdlib.torch.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        state = TorchState(optimizer=optimizer)
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(optimizer)
        state.restore()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert weight.item() == -1

    def test_a_value_that_is_assigned_later_is_saved_at_once(self, hvd):
        state = TorchState()
        for _ in range(2):
            state.model = model = torch.nn.Linear(2, 2)
            before = copy.deepcopy(model.state_dict())
            torch.nn.init.zeros_(model.weight)
            state.restore()
            assert state.model is model
            torch.testing.assert_close(model.state_dict(), before)

    def test_a_handler_of_the_programs_own(self, hvd):
        class Lengths(handlers.StateHandler):
            def save(self):
                self.length = len(self.value)

            def restore(self):
                del self.value[self.length :]

        before = list(handlers.get_handler_registry())
        handlers.set_handler_registry([*before, (bytearray, Lengths)])
        try:
            state = TorchState(text=(text := bytearray(b"ab")))
        finally:
            handlers.set_handler_registry(before)
        text += b"cd"
        state.restore()
        assert state.text is text
        assert text == b"ab"

    @pytest.mark.parametrize(
        ("count", "batches"), [(11, 0), (11, 1), (7, 1), (6, 1), (5, 1), (0, 0)]
    )
    def test_the_sampler_deals_what_is_left(self, hvd, count, batches):
        sampler = ElasticSampler(range(count), seed=5)
        sampler.set_epoch(2)
        for batch in range(batches):
            sampler.record_batch(batch, 3)
        order = list(range(count))
        random.Random(7).shuffle(order)
        left = order[6 * batches :]
        dealt = list(sampler)
        assert dealt == (left + left[: len(left) % 2])[hvd.rank() :: 2]
        assert len(sampler) == len(dealt)
        assert sampler.state_dict() == {"epoch": 2, "processed_num": 6 * batches}
        sampler.set_epoch(2)
        assert len(sampler) == (count + 1) // 2

    @pytest.mark.parametrize("peek", ["before", "after", "epoch 0", "workers", "callback", "all"])
    def test_looking_at_batches_repeats_no_sample(self, hvd, peek):
        sampler = ElasticSampler(data := torch.arange(12))
        loader = torch.utils.data.DataLoader(
            data, 2, sampler=sampler, num_workers=int(peek == "workers")
        )
        state = TorchState(sampler=sampler, epoch=0, seen=[])
        if peek == "callback":
            state.register_reset_callbacks([lambda: sampler.set_epoch(state.epoch)])

        @hvd.elastic.run
        def train(state):
            if peek in ("after", "epoch 0"):
                sampler.set_epoch(state.epoch if peek == "after" else 0)
            list(loader) if peek == "all" else next(iter(loader), None)
            for state.epoch in range(state.epoch, 2):  # noqa: B020
                sampler.set_epoch(state.epoch)
                for index, batch in enumerate(loader):
                    state.seen += hvd.allgather(batch.numpy()).tolist()
                    assert len(state.seen) <= 24
                    sampler.record_batch(index, 2)
                    if len(state.seen) in (12, 16):  # At the end of an epoch, and within one.
                        state.on_hosts_updated()
                    state.commit()

        train(state)
        assert sorted(state.seen[:12]) == sorted(state.seen[12:]) == list(range(12))

    def test_a_sampler_from_an_older_pickle_resumes(self, hvd):
        old = ElasticSampler.__new__(ElasticSampler)
        vars(old).update(dataset=range(8), shuffle=False, seed=0, _is_resuming=False)
        vars(old).update(epoch=3, processed_num=4)
        vars(old).update(num_replicas=2, rank=0, num_samples=2, total_size=4)
        sampler = pickle.loads(pickle.dumps(old))
        TorchState(sampler=sampler).sync()
        sampler.set_epoch(3)
        assert list(sampler) == [4 + hvd.rank(), 6 + hvd.rank()]

    @pytest.mark.parametrize("reset_after", [2, 4, 8])
    @pytest.mark.parametrize("sets_first", [False, True])
    def test_one_epoch_number_may_serve_several_passes(self, hvd, sets_first, reset_after):
        sampler = ElasticSampler(range(4))
        state = TorchState(sampler=sampler, passes=0, seen=[])

        @hvd.elastic.run
        def train(state):
            for state.passes in range(state.passes, 3):  # noqa: B020
                if sets_first:
                    sampler.set_epoch(0)
                next(iter(sampler), None)
                for sample in sampler:
                    state.seen += hvd.allgather_object(sample)
                    sampler.record_batch(0, 1)
                    if len(state.seen) == reset_after:
                        state.on_hosts_updated()
                    state.commit()
                if not sets_first:
                    sampler.set_epoch(0)

        train(state)
        assert sorted(state.seen) == sorted([0, 1, 2, 3] * 3)


def test_the_names_are_in_the_framework_module():
    assert hvdlib.torch.elastic.run is hvdlib.elastic.run
