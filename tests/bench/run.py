#!/usr/bin/env python3
"""Times a release build beside the peers that are installed, on data made from a seed.

It needs GNU time, and root to empty the page cache. Its files go to TMPDIR.
"""

import os
import secrets
from argparse import ArgumentParser
from pathlib import Path
from random import Random
from shutil import which

import bucket
import corpus
import folders
import growth
import latency
import million
import table
from measure import scratch
from rack import BUILD

PARTS = ["folders", "bucket", "latency", "million", "growth"]
PEERS = ["rsync", "restic", "rclone", "syncthing", "git-annex", "minio", "plocate", "openssl", "curl"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="a new one by default")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", choices=["LARGE", "SMALL"], default=["LARGE", "SMALL"])
    parser.add_argument("--shapes", nargs="+", choices=list(growth.SHAPES), default=list(growth.SHAPES))
    parser.add_argument("--encrypted", action="store_true", help="encrypt Surety's bucket")
    parser.add_argument("--files", type=int, default=10**6, help="the size of the studio corpus")
    parser.add_argument("--keep-studio", type=Path, metavar="DIR", help="keep that corpus for runs with this seed")
    asked = parser.parse_args()
    if not (BUILD / "examples" / "probe").exists():
        parser.error("run `cargo build --release --bins --examples` first")
    if "folders" in asked.only and os.geteuid() != 0:
        parser.error("the part `folders` empties the page cache, which needs root")
    missing, random = [peer for peer in PEERS if not which(peer)], Random(asked.seed)
    print(f"Seed {asked.seed}, {os.cpu_count()} cores. Not installed, and left out: {', '.join(missing) or 'nothing'}.")

    for part in ("folders", "bucket"):
        if part not in asked.only or (part == "bucket" and {"minio", "rclone"} & set(missing)):
            continue
        table.heading(part.title())
        for size in asked.sizes:
            with scratch() as place:
                plan = corpus.large() if size == "LARGE" else corpus.small(random)
                data = corpus.write(place.top / "data", plan, random)
                if part == "folders":
                    folders.measure(place, data, size)
                else:
                    bucket.measure(data, size, asked.encrypted)
    if "latency" in asked.only:
        table.heading("Latency")
        with scratch() as place:
            latency.measure(place, random)
    if "million" in asked.only:
        table.heading(f"{asked.files:,} files")
        with scratch() as place:
            million.measure(place, asked.seed, asked.files, asked.keep_studio)
    if "growth" in asked.only:
        growth.measure(asked.shapes, random)


if __name__ == "__main__":
    main()
