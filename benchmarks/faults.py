"""Kill, freeze, cut off and restart the hosts of an elastic torchrun job, and see whether it still trains as well.

    python -m benchmarks.faults [--faults 32] [--seed 0] [--parallel 3] [--keep FOLDER]

Three hosts in network namespaces, each with a folder of its own for a disk, run `fit` under `torchrun --nnodes=2:3`.
A fourth holds only the rendezvous store, so that any of the three can fail. A launcher that exits is started again,
as a service manager would do. Runs alternate between density "auto" and 0.01, and each is compared with an undisturbed
run of the same density. The model is tiny and every step sleeps, so the benchmark needs little CPU; for the same
reason torchrun forks its workers, having loaded torch and the kernels. Needs root and iproute2.
"""

import argparse
import atexit
import contextlib
import gc
import hashlib
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.network import Network

HOSTS, PORT = 3, 29400
HANG_SECONDS = 300
KINDS = (
    "kill a worker",
    "kill a host",
    "replace a host",
    "freeze a worker",
    "freeze a host",
    "cut a host off",
    "restart a host",
    "kill all hosts",
)
DENSITIES = ("auto", 0.01)
STORE = f"""
import signal, torch.distributed
store = torch.distributed.TCPStore("localhost", {PORT}, is_master=True, wait_for_workers=False)
signal.pause()
"""
TORCHRUN = "import benchmarks.faults, torch.distributed.run; benchmarks.faults.warm_up(); torch.distributed.run.main()"


def warm_up() -> None:
    """Load in a launcher, once, what each of the workers that it forks would have to load again."""
    import torch

    import benchmarks.workloads
    import sparsewire.training.fit  # noqa: F401
    from sparsewire import ThreadHandler, share

    def take_steps(handler):
        model = torch.nn.Linear(200, 200)
        with contextlib.closing(share(model, torch.optim.AdamW(model.parameters()), handler=handler)) as optimizer:
            for _ in range(3):
                model(torch.randn(200)).sum().backward()
                optimizer.step()
            optimizer.synchronize()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take_steps, ThreadHandler.group(2)))
    benchmarks.workloads.stdlib(False)
    gc.freeze()
    atexit.register(gc.unfreeze)


def train(folder: Path, density: str | float, steps: int, pause: float, timeout: float) -> None:
    """One worker: a small convolutional model of the next byte of Python's standard library."""
    import torch
    import torch.nn.functional as F
    from torch import nn

    import sparsewire as sw
    from benchmarks.workloads import held_out_windows, stdlib, warm_cosine

    class Windows:
        def __iter__(self):
            while True:
                rows = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)].long()
                yield rows[:, :-1], rows[:, 1:]

    def loss(model, batch):
        if model.training:
            # While a host is missing, slower still: or the run could end before it is back for the next fault.
            time.sleep(pause if int(os.environ["WORLD_SIZE"]) == HOSTS else 4 * pause)
        return F.cross_entropy(model[1](model[0](batch[0]).mT), batch[1][:, 3:])

    def publish(name, content):
        (folder / "partial").write_text(json.dumps(content))
        (folder / "partial").replace(folder / name)

    text = torch.tensor(stdlib(False))
    torch.manual_seed(int(os.environ["RANK"]))
    model = nn.Sequential(nn.Embedding(256, 16), nn.Sequential(nn.Conv1d(16, 48, 4), nn.ReLU(), nn.Conv1d(48, 256, 1)))
    result = sw.fit(
        model,
        torch.optim.AdamW(model.parameters()),
        Windows(),
        loss,
        steps=steps,
        planned_workers=HOSTS,
        schedule=lambda step: 0.01 * warm_cosine(step / steps),
        evaluate=lambda model: loss(model, held_out_windows(stdlib, 512, 1)[0]),
        sharing={"density": density, "timeout": timeout},
        out=folder,
        checkpoint_seconds=5,
        log_every=2,
        on_record=lambda record: publish("status", record | {"pid": os.getpid(), "time": time.monotonic()}),
    )
    weights = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()
    publish("result", {"loss": result.evaluation["loss"], "samples": result.samples, "weights": weights})


@dataclass(kw_only=True)
class Outcome:
    density: str | float
    loss: float = 0.0
    samples: int = 0
    recoveries: list[tuple[str, float]] = field(default_factory=list)
    """Each fault, and the seconds until the job had got beyond where it struck."""
    checked: int = 0
    unreadable: int = 0


class Job:
    """The three launchers, and what can be done to them."""

    def __init__(self, network: Network, folder: Path, settings: Sequence[object], fewest: int) -> None:
        self.network, self.folder, self.settings, self.fewest = network, folder, settings, fewest
        self.launchers: dict[int, subprocess.Popen] = {}
        self.down: set[int] = set()
        self._popen(HOSTS, [sys.executable, "-c", STORE])

    def _popen(self, host: int, command: list) -> subprocess.Popen:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with (self.folder / f"host{host}.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": environment, "cwd": Path(__file__).parents[1]}
            return self.network.popen(host, command, **options)

    def disk(self, host: int) -> Path:
        return self.folder / f"host{host}"

    def read(self, name: str) -> list[dict]:
        found = []
        for host in range(HOSTS):
            with contextlib.suppress(FileNotFoundError):
                found.append(json.loads((self.disk(host) / name).read_text()) | {"host": host})
        return found

    def training(self, since: float, workers: int | None = None, beyond: float = 0) -> list[dict]:
        """The status of each host that has been past step `beyond` since then, in a job of that many workers."""
        recent = [status for status in self.read("status") if status["time"] > since and status["step"] > beyond]
        return [status for status in recent if workers in (None, status["workers"])]

    def until(self, what: str, condition: Callable[[], object]) -> None:
        """Keep the launchers running until `condition` holds or the job has finished."""
        latest = time.monotonic()
        while not condition() and not self.read("result"):
            for host in set(range(HOSTS)) - self.down:
                if host not in self.launchers or self.launchers[host].poll() is not None:
                    self._start(host)
            latest = max([latest, *(status["time"] for status in self.read("status"))])
            if time.monotonic() > latest + HANG_SECONDS:
                raise TimeoutError(f"the job in {self.folder} hangs: waited {HANG_SECONDS} s for {what}")
            time.sleep(0.2)

    def _start(self, host: int) -> None:
        rendezvous = "is_host=0,last_call_timeout=4,read_timeout=120"
        options = [
            *(
                f"--nnodes={self.fewest}:{HOSTS}",
                "--max-restarts=1000",
                "--monitor-interval=0.5",
                "--start-method=fork",
            ),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={self.network.address(HOSTS)}:{PORT}", "--rdzv-id=faults"),
            *(f"--rdzv-conf={rendezvous}", f"--local-addr={self.network.address(host)}"),
            f"--log-dir={self.folder / 'torchrun'}",
        ]
        worker = ["--run-path", __file__, "--worker", self.disk(host), json.dumps(self.settings)]
        self.launchers[host] = self._popen(host, [sys.executable, "-c", TORCHRUN, *options, *worker])

    def _processes(self, host: int) -> list[int]:
        launcher = psutil.Process(self.launchers[host].pid)
        return [process.pid for process in (launcher, *launcher.children(recursive=True))]

    def strike(self, kind: str, victim: dict) -> float:
        """Do the harm, wait for the job to get over it, and undo it. Returns the seconds that took."""
        host, struck = victim["host"], time.monotonic()
        hosts = range(HOSTS) if kind == "kill all hosts" else [host]
        pids = [victim["pid"]] if kind.endswith("worker") else [pid for h in hosts for pid in self._processes(h)]
        if kind == "cut a host off":
            self.network.cut(host)
        elif kind == "restart a host":
            self.launchers[host].terminate()
        else:
            _send(pids, signal.SIGSTOP if kind.startswith("freeze") else signal.SIGKILL)
        self.down = set() if kind == "kill all hosts" else {host}
        self.until(f"recovery from '{kind}'", lambda: self.training(struck + 1, beyond=victim["step"] + 5))
        seconds = time.monotonic() - struck
        if kind == "cut a host off":
            self.network.restore(host)
        elif kind == "replace a host":
            shutil.rmtree(self.disk(host))
        elif kind.startswith("freeze"):
            _send(pids, signal.SIGCONT)
        self.down = set()
        return seconds

    def verify_checkpoints(self, outcome: Outcome) -> None:
        from sparsewire.packing import unpack
        from sparsewire.training.checkpoints import Folder

        outcome.unreadable += len(list(self.folder.glob("host*/checkpoints/*.damaged")))
        for path in self.folder.glob("host*/checkpoints/*.ckpt"):
            with contextlib.suppress(FileNotFoundError), tempfile.TemporaryDirectory() as scratch:
                content = path.read_bytes()  # The job goes on pruning, so check a copy.
                Path(scratch, path.name).write_bytes(content)
                folder = Folder(Path(scratch), json.loads(content.partition(b"\n")[0].split(b" ", 2)[2])["identity"])
                states = [unpack(state) for label in folder.labels() if (state := folder.read(label))]
                outcome.checked += 1
                outcome.unreadable += len(states) != 1


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def run(
    folder: Path,
    density: str | float,
    faults: Sequence[tuple[str, int]],
    *,
    steps: int = 800,
    pause: float = 0.25,
    timeout: float = 10.0,
    seed: int = 0,
) -> Outcome:
    """Train once. Each (kind, host) strikes at a seeded moment at which all three hosts are training."""
    chance, outcome = random.Random(seed), Outcome(density=density)
    folder.mkdir(parents=True)
    with Network(HOSTS + 1, mbit=100) as network:
        # A run with no faults waits for all three hosts: on a busy machine torchrun would start without a late one.
        job = Job(network, folder, [density, steps, pause, timeout], fewest=2 if faults else HOSTS)
        for number, (kind, host) in enumerate(faults):
            due, since = steps * (0.02 + 0.8 * (number + chance.random() / 2) / len(faults)), time.monotonic()
            job.until("all hosts", lambda due=due, since=since: len(job.training(since, HOSTS, due)) == HOSTS)
            if job.read("result"):
                break
            time.sleep(chance.random() / 4)
            outcome.recoveries.append((kind, job.strike(kind, job.read("status")[host])))
            job.verify_checkpoints(outcome)
        job.until("the end", lambda: False)
        for result in job.read("result"):
            if code := job.launchers[result["host"]].wait(HANG_SECONDS):
                raise RuntimeError(f"the launcher of host {result['host']} in {folder} exited with code {code}")
        job.verify_checkpoints(outcome)
        results = job.read("result")
    if len(results) < 2 or len({result["weights"] for result in results}) > 1:
        raise RuntimeError(f"the hosts in {folder} did not end with the same weights: {results}")
    outcome.loss, outcome.samples = results[0]["loss"], results[0]["samples"]
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=3, help="runs at a time")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the hosts' disks and logs")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        train(Path(options.worker[0]), *json.loads(options.worker[1]))
        return
    chance = random.Random(options.seed)
    plans: list[tuple[str | float, list[tuple[str, int]]]] = [(density, []) for density in DENSITIES]
    while sum(len(faults) for _, faults in plans) < options.faults:
        for density in DENSITIES:  # Each run meets each kind once.
            plans.append((density, [(kind, chance.randrange(HOSTS)) for kind in chance.sample(KINDS, len(KINDS))]))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        root = (options.keep or Path(scratch)).absolute()
        runs = [pool.submit(run, root / f"run{n}", *plan, seed=options.seed + n) for n, plan in enumerate(plans)]
        outcomes: list[Outcome] = []
        for future in runs:
            outcomes.append(outcome := future.result())
            calm = outcomes[DENSITIES.index(outcome.density)]
            faults = ", ".join(kind for kind, _ in outcome.recoveries) or "undisturbed"
            print(
                f"density {outcome.density}: loss {outcome.loss:.4f} ({outcome.loss / calm.loss - 1:+.2%}), "
                f"{outcome.samples:,} samples; {faults}",
                flush=True,
            )
    sys.exit(0 if summarize(outcomes, options.faults) else 1)


def summarize(outcomes: list[Outcome], wanted: int) -> bool:
    recoveries = [recovery for outcome in outcomes for recovery in outcome.recoveries]
    for kind, count in sorted(Counter(kind for kind, _ in recoveries).items()):
        seconds = [seconds for other, seconds in recoveries if other == kind]
        print(f"{kind:16} {count} times, over it in {statistics.median(seconds):.0f} s (at most {max(seconds):.0f})")
    worst = max(abs(outcome.loss / outcomes[DENSITIES.index(outcome.density)].loss - 1) for outcome in outcomes)
    checked, unreadable = sum(o.checked for o in outcomes), sum(o.unreadable for o in outcomes)
    print(
        f"{len(recoveries)} faults, no hang, {unreadable} of {checked} checkpoints unreadable, loss within {worst:.2%}"
    )
    return worst < 0.03 and not unreadable and len(recoveries) >= wanted


if __name__ == "__main__":
    main()
