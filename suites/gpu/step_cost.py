"""What a training step shaped like GPT-2 small costs on two simulated GPUs.

    python -m suites.gpu.step_cost [--links one-host] [--read-loss] [--json results.json]

Device times follow the model in simulator/simulator.h and simulator/nccl_timing.cc. Host times
are real, so run it on an idle machine. Each contender is compared with a baseline that orders
NCCL's calls on streams as DDP does, and does nothing else.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUITES = Path(__file__).parents[1]
# Microseconds of latency, and GB/s of bus bandwidth: NVLink, and a network of 200 Gbit/s.
LINKS = {"one-host": (10, 350), "several-hosts": (30, 25)}
BASELINES = {
    "baseline": "baseline",
    "optimizer": "baseline",
    "ddp": "baseline",
    "baseline+clip": "baseline+clip",
    "optimizer+clip": "baseline+clip",
}
COLUMNS = {
    "step": "step ms",
    "idle": "idle ms",
    "waits": "host waits",
    "blocked": "blocked ms",
    "host": "host ms",
    "cpu": "CPU ms",
    "launches": "launches",
    "calls": "calls",
}
LEGEND = """\
All figures are simulated, and are medians for one step of rank 0.
  ratio, mean   the step's time over its baseline's in the same repeat: median and mean
  idle          the compute stream runs no kernel
  host waits    calls that wait for the device, and the time blocked in them; polling is not seen
  host          the host takes to issue the step, with every kind of waiting
  CPU           of all the rank's threads, with the simulator's
  launches      NCCL groups, and the calls in them"""


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--contenders", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--steps", type=int, default=8, help="in each repeat")
    parser.add_argument("--warm-up", type=int, default=8, help="steps before the first repeat")
    parser.add_argument("--read-loss", action="store_true", help="call loss.item() in each step")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args(arguments)
    wanted = {*options.contenders, *(BASELINES[name] for name in options.contenders)}
    options.contenders = [name for name in BASELINES if name in wanted]
    return options


def environment(link, folder):
    from suites.gpu import toolchain

    libraries = toolchain.simulated_libraries()
    latency, bandwidth = LINKS[link]
    path = [toolchain.HERE / "simulator", SUITES, os.environ.get("PYTHONPATH")]
    settings = {
        "LD_LIBRARY_PATH": os.pathsep.join(str(library.parent) for library in libraries),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "CUDA_VISIBLE_DEVICES": toolchain.ALL_VISIBLE,
        "OMP_NUM_THREADS": 1,
        "SIMULATED_TIMING": 1,
        "SIMULATED_TORCH_DEVICE": toolchain.simulated_torch_device(),
        "SIMULATED_NCCL_FOLDER": folder,
        "SIMULATED_NCCL_MICROSECONDS": latency,
        "SIMULATED_NCCL_GB_PER_SECOND": bandwidth,
        "HVDLIB_NCCL_LIBRARY": libraries[1],
        "HVDLIB_SIZE": 2,
        "HVDLIB_SECRET": secrets.token_hex(),
    }
    return os.environ | {name: str(value) for name, value in settings.items()}


def run(link, options):
    """For each contender, the figures of each repeat."""
    command = [sys.executable, "-m", "gpu.step_ranks", json.dumps(vars(options), default=str)]
    with tempfile.TemporaryDirectory() as folder:
        shared = environment(link, folder)
        ranks = [
            subprocess.Popen(command, cwd=folder, env=shared | {"HVDLIB_RANK": str(rank)})
            for rank in range(2)
        ]
        try:
            while (statuses := [rank.poll() for rank in ranks]) != [0, 0]:
                if any(statuses):
                    sys.exit(f"a rank has failed; the exit statuses are {statuses}")
                time.sleep(0.2)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return json.loads(Path(folder, "figures.json").read_text())


def summarize(repeats):
    rows = {}
    for name, own in repeats.items():
        pairs = zip(own, repeats[BASELINES[name]], strict=True)
        ratios = [figures["step"] / baseline["step"] for figures, baseline in pairs]
        rows[name] = {"ratio": statistics.median(ratios), "mean": statistics.mean(ratios)}
        rows[name] |= {key: statistics.median(figures[key] for figures in own) for key in COLUMNS}
    return rows


def show(link, rows):
    print("\n{}: {} us, {} GB/s (simulated)".format(link, *LINKS[link]))
    print(f"{'':15}{'ratio':>7}{'mean':>7}", *(f"{title:>10}" for title in COLUMNS.values()))
    for name, row in rows.items():
        ratios = f"{row['ratio']:7.3f}{row['mean']:7.3f}"
        print(f"{name:15}{ratios}", *(f"{row[key]:10.1f}" for key in COLUMNS), flush=True)


def main(arguments=None):
    options = parse(arguments)
    print(LEGEND)
    results = {}
    for link in options.links:
        results[link] = summarize(run(link, options))
        show(link, results[link])
    if options.json:
        options.json.write_text(json.dumps({"simulated": True, "links": results}, indent=2))


if __name__ == "__main__":
    main()
