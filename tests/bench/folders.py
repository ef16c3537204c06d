"""Indexing, scrubbing, copying and reading, beside each peer that is installed."""

import os
from collections.abc import Callable
from functools import partial
from shutil import which

import table
from corpus import Corpus
from measure import Cost, Scratch, Word, empty_cache, middle
from rack import Node
from servers import Syncthings

Costs = dict[tuple[str, str], Cost]

# How many times quicker than a peer each job is to be.
GOALS = {
    ("LARGE", "Index", "git-annex"): 4,
    ("LARGE", "Index", "Syncthing"): 1,
    ("SMALL", "Index", "restic"): 4,
    ("SMALL", "Index", "Syncthing"): 8,
    ("LARGE", "Scrub", "the disk"): 0.9,
    ("SMALL", "Scrub", "rclone"): 2,
    ("LARGE", "Copy", "Syncthing"): 2,
    ("LARGE", "Copy", "rsync"): 1,
    ("SMALL", "Copy", "rsync"): 2,
}
LIMITS = ("the disk", "bare SHA-256")
READ_BYTES_PER_SECOND = 1e9


def on_each_file(data: Corpus, command: str) -> tuple[Word, ...]:
    """What runs a command on each file, with all cores."""
    each = f'find "$0" -type f -printf "%P\\0" | (cd "$0" && xargs -0 -P {os.cpu_count()} -I @ {command})'
    return "sh", "-c", each, data.top


def on_each(place: Scratch, data: Corpus, command: str) -> Cost:
    return place.time(*on_each_file(data, command))


def cold(job: Callable[[], Cost]) -> Cost:
    """The middle one of three runs, each from an empty page cache."""

    def once() -> Cost:
        empty_cache()
        return job()

    return middle(once)


def hardware(place: Scratch, data: Corpus) -> Costs:
    data.warm()
    hash_all = partial(on_each, place, data, "openssl dgst -sha256 @")
    costs = {("Index", "bare SHA-256"): hash_all(), ("Scrub", "bare SHA-256"): cold(hash_all)}
    write = f"dd if=@ of={place.top}/written/@ bs=4M oflag=direct conv=fsync"
    (place.top / "written" / data.names[0]).parent.mkdir(parents=True)
    costs["Copy", "the disk"] = on_each(place, data, write)
    place.remove("written")
    read = partial(on_each, place, data, "dd if=@ of=/dev/null bs=4M iflag=direct")
    return costs | {("Scrub", "the disk"): cold(read)}


def syncthing(place: Scratch, data: Corpus) -> Costs:
    pair, files = Syncthings(place), len(data.names)
    data.warm()
    costs = {("Index", "Syncthing"): place.cost(lambda: pair.share(0, data.top, files))}
    data.warm()
    costs["Copy", "Syncthing"] = place.cost(lambda: pair.share(1, place.top / "synced", files))
    place.stop(*pair.NAMES)
    place.remove("synced", f"{data.top.name}/.stfolder")
    return costs


def git_annex(place: Scratch, data: Corpus) -> Costs:
    annex = Corpus(place.top / "annex", data.names, data.size)
    git = ("git", "-C", annex.top, "-c", "user.name=bench", "-c", "user.email=bench@localhost")
    place.run("cp", "-a", data.top, annex.top)
    place.run(*git, "init")
    place.run(*git, "annex", "init")
    annex.warm()
    costs = {("Index", "git-annex"): place.time(*git, "annex", "add", "--jobs=cpus")}
    costs["Scrub", "git-annex"] = cold(partial(place.time, *git, "annex", "fsck", "--jobs=cpus"))
    place.remove("annex")
    return costs


def restic(place: Scratch, data: Corpus) -> Costs:
    place.environment |= {"RESTIC_REPOSITORY": str(place.top / "restic"), "RESTIC_PASSWORD": "bench"}
    place.run("restic", "init")
    data.warm()
    costs = {("Index", "restic"): place.time("restic", "--no-cache", "backup", "--compression", "off", data.top)}
    costs["Scrub", "restic"] = cold(partial(place.time, "restic", "--no-cache", "check", "--read-data"))
    place.remove("restic")
    return costs


def rclone(place: Scratch, data: Corpus) -> Costs:
    sums = place.top / "sums"
    place.run("rclone", "hashsum", "sha256", data.top, "--output-file", sums)
    return {("Scrub", "rclone"): cold(partial(place.time, "rclone", "checksum", "sha256", sums, data.top))}


def rsync(place: Scratch, data: Corpus) -> Costs:
    data.warm()
    cost = place.time("rsync", "-a", "--fsync", f"{data.top}/", place.top / "rsync")
    place.remove("rsync")
    return {("Copy", "rsync"): cost}


def read(nas: Node, data: Corpus) -> None:
    size, sha256 = data.size / len(data.names), nas.json("where", f"home/files/{data.names[0]}")["sha256"]
    nas.run("shards", "add", "home", data.top / data.names[1], "--name", "set", "--shard-size", "1GiB")
    for job, call in {"blob": ("read", "home", sha256), "shard": ("read-shard", "home", "set", "0")}.items():
        wall = nas.probe(*call, runs=15)["whole"]
        rate = size / wall
        goal = table.verdict("1 GB/s", rate >= READ_BYTES_PER_SECOND)
        table.row(f"Read a {job} over gRPC", table.seconds(wall), "", f"{rate / 1e9:.2f} GB/s", goal)


def measure(place: Scratch, data: Corpus, size: str) -> None:
    nas, is_large = Node(place, "nas").start().found(), size == "LARGE"
    data.warm()
    ours = {"Index": nas.time("hold", "home/files", data.top)}
    ours["Scrub"] = cold(partial(nas.time, "scrub"))
    keeper = Node(place, "keeper").start("--replicate", "1TB").join(nas)
    data.warm()
    ours["Copy"] = keeper.replicate(len(data.names))
    place.stop("keeper")
    if is_large:
        nas.need(1)
        read(nas, data)
    place.stop("nas")
    place.remove("nas", "keeper")

    peers = {"rsync": rsync, "restic": restic, "rclone": rclone, "syncthing": syncthing}
    # git-annex takes minutes over small files.
    peers |= {"git-annex": git_annex, "openssl": hardware} if is_large else {}
    theirs = {key: cost for program, peer in peers.items() if which(program) for key, cost in peer(place, data).items()}
    for job, cost in ours.items():
        for peer in sorted(peer for done, peer in theirs if done == job):
            table.beside(f"{job} {size}", cost, peer, theirs[job, peer], GOALS.get((size, job, peer)))
    scrubs = [(cost.cpu, peer) for (job, peer), cost in theirs.items() if job == "Scrub" and peer not in LIMITS]
    if is_large and scrubs:
        (cpu, peer), own = min(scrubs), ours["Scrub"].cpu
        table.ratio("Scrub LARGE, in CPU", table.seconds(own), f"{peer}: {table.seconds(cpu)}", cpu / own, 2)
