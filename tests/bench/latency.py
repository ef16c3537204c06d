"""How soon a change is on another device, beside Syncthing."""

import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from shutil import which

import corpus
import table
from measure import Cost, Scratch
from rack import Node
from servers import Syncthings

FILES = 20
RUNS = 7


def typical(job: Callable[[], Cost]) -> Cost:
    return sorted((job() for _ in range(RUNS)), key=lambda cost: cost.wall)[RUNS // 2]


def edit(place: Scratch, here: Path, there: Path, random: Random) -> Cost:
    """Writes over the start of a file that is at rest, and waits until its copy begins the same."""
    start = random.randbytes(8)

    def has_arrived() -> bool:
        try:
            with there.open("rb") as file:
                return file.read(len(start)) == start
        except FileNotFoundError:
            return False

    def job() -> None:
        with here.open("r+b") as file:
            file.write(start)
        place.until(has_arrived)

    time.sleep(1)
    return place.cost(job)


def measure(place: Scratch, random: Random) -> None:
    few = corpus.write(place.top / "few", corpus.tiny(FILES), random)
    data = corpus.write(place.top / "data", [("note", 1000), ("take", 256 * corpus.MIB)], random)
    desk = Node(place, "desk").start().found()
    laptop = Node(place, "laptop").start().join(desk)
    desk.run("pin", "home/few", few.top)
    laptop.run("sync")

    def pin() -> None:
        laptop.run("pin", "home/few", place.top / "few-there")
        place.until(lambda: desk.counts(2, FILES, "home/few"))

    table.within(f"Pin {FILES} files, until the other node counts the copies", place.cost(pin), 0.3)
    desk.run("pin", "home/all", data.top)
    laptop.run("pin", "home/all", place.top / "there")
    desk.run("sync")
    table.at_most(
        "One challenge of a large file, over gRPC", desk.probe("challenge", "home/all/take", runs=21)["whole"], 0.01
    )
    table.note("…by `surety challenge`", table.shown(desk.time("challenge", "home/all/take", runs=21)))

    def edits(there: Path) -> list[Cost]:
        return [
            typical(lambda: edit(place, data.top / "note", there / "note", random)),
            edit(place, data.top / "take", there / "take", random),
        ]

    ours, jobs = edits(place.top / "there"), ("Save a small file", "Edit 8 bytes of 256 MiB")
    place.stop("desk", "laptop")
    table.within(f"{jobs[0]}, until it is there", ours[0], 0.5)
    if which("syncthing"):
        pair = Syncthings(place)
        pair.share(0, data.top, len(data.names))
        pair.share(1, place.top / "synced", len(data.names))
        for job, own, theirs in zip(jobs, ours, edits(place.top / "synced")):
            table.beside(job, own, "Syncthing", theirs)
