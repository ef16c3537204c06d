"""Runs programs in a scratch folder, and measures what a job costs all of them."""

import ctypes
import os
import re
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

Word = str | Path | int
PATIENCE_SECONDS = 3600


@dataclass(frozen=True)
class Cost:
    wall: float
    # By process. Commands that have ended are added up under one name.
    cpus: dict[str, float]
    peaks: dict[str, int]

    @property
    def cpu(self) -> float:
        return sum(self.cpus.values())

    @property
    def peak_bytes(self) -> int:
        """Of the largest process, other than an S3 server."""
        return max(peak for name, peak in self.peaks.items() if name != "minio")

    def without(self, *idle: str) -> "Cost":
        cpus = {name: cpu for name, cpu in self.cpus.items() if name not in idle}
        return Cost(self.wall, cpus, {name: self.peaks[name] for name in cpus})


class Daemon:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(self.clock))

    def cpu(self) -> float:
        return time.clock_gettime(self.clock.value)

    def memory(self, field: str) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


def cpu_of_ended() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Scratch:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.log = (top / "log").open("ab")
        self.daemons: dict[str, Daemon] = {}
        self.environment = dict(os.environ)
        self.peak_bytes = 0

    def start(self, name: str, *command: Word) -> None:
        words = list(map(str, command))
        self.daemons[name] = Daemon(subprocess.Popen(words, stdout=self.log, stderr=self.log, env=self.environment))

    def stop(self, *names: str) -> None:
        processes = [self.daemons.pop(name).process for name in names]
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()

    def run(self, *command: Word, keeps_output: bool = True) -> str:
        # A child of this process would start with this one's peak memory, so GNU time stands between.
        done = subprocess.run(
            ["time", "--format", "\n%M", *map(str, command)],
            stdout=subprocess.PIPE if keeps_output else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=self.environment,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise RuntimeError(f"{command} failed: {done.stdout}{done.stderr}")
        self.peak_bytes = max(self.peak_bytes, int(done.stderr.split()[-1]) * 1024)
        return done.stdout

    def until(self, holds: Callable[[], object], pause: float = 0.002) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            ended = [name for name, daemon in self.daemons.items() if daemon.process.poll() is not None]
            if ended or time.monotonic() > deadline:
                raise RuntimeError(f"a wait is in vain; ended: {ended}\n{(self.top / 'log').read_text()[-2000:]}")
            time.sleep(pause)

    def cost(self, job: Callable[[], object], runs: int = 1) -> Cost:
        """The median wall time of some runs, and their mean CPU time."""
        os.sync()
        self.peak_bytes = 0
        for daemon in self.daemons.values():
            daemon.forget_peak()
        before = {name: daemon.cpu() for name, daemon in self.daemons.items()}
        ended, walls = cpu_of_ended(), []
        for _ in range(runs):
            began = time.perf_counter()
            job()
            walls.append(time.perf_counter() - began)
        cpus = {name: (daemon.cpu() - before.get(name, 0)) / runs for name, daemon in self.daemons.items()}
        cpus["commands"] = (cpu_of_ended() - ended) / runs
        peaks = {name: daemon.memory("VmHWM") for name, daemon in self.daemons.items()}
        return Cost(statistics.median(walls), cpus, peaks | {"commands": self.peak_bytes})

    def time(self, *command: Word, runs: int = 1) -> Cost:
        return self.cost(lambda: self.run(*command, keeps_output=False), runs)

    def remove(self, *names: str) -> None:
        for name in names:
            shutil.rmtree(self.top / name)


@contextmanager
def scratch() -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(prefix="bench-") as top:
        place = Scratch(Path(top))
        try:
            yield place
        finally:
            place.stop(*place.daemons)
            place.log.close()


def median(costs: Iterable[Cost]) -> Cost:
    """The one with the median wall time."""
    in_order = sorted(costs, key=lambda cost: cost.wall)
    return in_order[len(in_order) // 2]


def middle(job: Callable[[], Cost]) -> Cost:
    return median(job() for _ in range(3))


def empty_cache() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
