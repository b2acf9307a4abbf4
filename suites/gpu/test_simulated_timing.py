"""The timed mode keeps its accounts by the stated model, whatever the machine's load."""

import json
import sys

import pytest

from gpu import toolchain
from gpu.rank import counter
from gpu.test_torch_on_gpus import start
from jobs.inside_rank import fetch, post
from jobs.job import clean_environment, run_job

pytestmark = pytest.mark.ranks(1)


@pytest.fixture
def timed(simulated):
    settings = {"SIMULATED_TORCH_DEVICE": toolchain.simulated_torch_device(), "SIMULATED_TIMING": 1}
    return lambda program, size, **more: simulated(program, size, **settings, **more).succeed(120)


def recorded():
    import torch

    event = torch.Event("cuda", enable_timing=True)
    event.record()
    return event


def test_streams_overlap_and_kernels_take_the_time_of_their_bytes(timed):
    def program(_):
        import timing
        import torch

        side, three_gigabytes = torch.cuda.Stream(), torch.empty(750_000_000, device="cuda")
        with timing.held():
            timing.compute(0)
            start = recorded()
            side.wait_event(start)
            with side:
                timing.compute(5)
            three_gigabytes.zero_()
            torch._foreach_mul_(three_gigabytes.chunk(10), 2)
            middle = recorded()
            torch.cuda.current_stream().wait_stream(side)
            three_gigabytes.clone()
            end = recorded()
            assert not start.query()
        end.synchronize()
        return start.elapsed_time(middle), start.elapsed_time(end), timing.kernel_milliseconds()

    assert timed(program, 1) == [pytest.approx((3.004, 7.002, 5.006))]


def test_a_training_step_can_be_queued_behind_a_held_stream(timed):
    def program(_):
        import timing
        import torch

        nn = torch.nn
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU()).cuda()
        optimizer, waits = torch.optim.AdamW(model.parameters()), counter("host waits")
        with timing.held():
            loss = model(torch.randn(4, 3, device="cuda")).abs().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        assert counter("host waits") == waits
        assert loss.item() == 0
        assert counter("host waits") == waits + 1
        assert torch.cuda.current_stream().query()

    timed(program, 1)


@pytest.mark.parametrize("wrapper", ["optimizer", "ddp"])
def test_so_can_steady_steps_of_two_ranks_with_synchronised_batch_norm(timed, wrapper):
    """Unlike the count of host waits, this would also find one that polls."""

    def program(rank):
        import timing

        torch, hvd = start()
        nn = torch.nn
        model = nn.Sequential(nn.Linear(3, 5), hvd.SyncBatchNorm(5), nn.Linear(5, 2)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if wrapper == "optimizer":
            optimizer = hvd.DistributedOptimizer(optimizer)
        else:
            store = torch.distributed.FileStore("store", 2)
            torch.distributed.init_process_group("hvdlib", store=store, rank=rank, world_size=2)
            # Its check of the ranks' shapes needs values.
            model = nn.parallel.DistributedDataParallel(model, init_sync=False)

        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.randn(4, 3, device="cuda")).abs().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()

        train(5)
        torch.cuda.synchronize()
        with timing.held():
            train(3)
            assert not torch.cuda.current_stream().query()

    timed(program, 2)


def test_a_transfer_begins_when_the_last_member_has_started(timed):
    def program(rank):
        import timing
        import torch
        from cupy import cuda
        from cupy.cuda import nccl

        torch.cuda.set_device(rank)
        cuda.Device(rank).use()
        communicator = nccl.NcclCommunicator(2, b"id".ljust(128, b"\0"), rank)
        data = torch.empty(10**7, device="cuda").data_ptr()

        def reduce():
            communicator.allReduce(data, data, 10**7, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
            return recorded()

        with timing.held():
            together = reduce()
            timing.compute(3 * rank)
            end = reduce()
            post(f"queued {rank}")
            fetch(f"queued {1 - rank}")
        end.synchronize()
        return together.elapsed_time(end)

    link = {"SIMULATED_NCCL_MICROSECONDS": 500, "SIMULATED_NCCL_GB_PER_SECOND": 20}
    assert timed(program, 2, **link) == pytest.approx([3 + 0.5 + 2] * 2)


def test_the_cost_of_a_step_is_reported(tmp_path):
    toolchain.simulated_torch_device()
    flags = f"--links one-host --repeats 1 --steps 1 --warm-up 2 --json {tmp_path}/figures.json"
    command = [sys.executable, "-m", "suites.gpu.step_cost", *flags.split()]
    done = run_job(command, timeout=180, env=clean_environment(), cwd=toolchain.HERE.parents[1])
    assert done.returncode == 0, done.stderr
    assert "All figures are simulated" in done.stdout
    rows = json.loads((tmp_path / "figures.json").read_text())["links"]["one-host"]
    assert list(rows) == ["baseline", "optimizer", "ddp", "baseline+clip", "optimizer+clip"]
    assert all(row["step"] > 34.5 and row["idle"] > 0 and row["calls"] for row in rows.values())
    for name in ("baseline", "baseline+clip"):
        assert [rows[name][key] for key in ("ratio", "waits", "launches")] == [1, 0, 13]
