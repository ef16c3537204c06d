"""Makes files from a seed."""

import mmap
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from random import Random

MIB = 1 << 20
MOST_TOUCHED_BYTES = 4096 * MIB
# Surety reads a file twice if it was written a moment ago.
SETTLING_SECONDS = 3

Plan = Iterable[tuple[str, int]]


@dataclass(frozen=True)
class Corpus:
    top: Path
    names: list[str]
    size: int

    def warm(self) -> None:
        room = bytearray(MIB)
        for name in self.names:
            with (self.top / name).open("rb", buffering=0) as file:
                while file.readinto(room):
                    pass
        # A virtual machine pays dearly for its first touch of memory, and a peer that empties the cache as it
        # reads would be spared that.
        mmap.mmap(-1, min(2 * self.size + MIB, MOST_TOUCHED_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def write(top: Path, plan: Plan, random: Random) -> Corpus:
    names, total = [], 0
    for name, size in plan:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        with (top / name).open("wb") as file:
            file.writelines(random.randbytes(min(MIB, size - start)) for start in range(0, size, MIB))
        names.append(name)
        total += size
    time.sleep(SETTLING_SECONDS)
    return Corpus(top, names, total)


def large() -> Plan:
    return ((f"takes/take-{number}", 256 * MIB) for number in range(8))


def small(random: Random) -> Plan:
    return ((f"{number // 300}/take-{number}", random.randint(1 << 10, 64 << 10)) for number in range(20_000))


def tiny(count: int, per_folder: int = 100) -> Plan:
    return ((f"{number // per_folder}/take-{number}", 100) for number in range(count))


def deep(levels: int) -> Plan:
    folders = (f"{tree}/" + "d/" * level for tree in range(10) for level in range(levels))
    return ((f"{folder}take-{number}", 100) for folder in folders for number in range(8))
