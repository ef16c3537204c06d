"""A corpus shaped like a recording studio's. One node holds it, two mirror it, and a fourth has no bytes."""

import time
from functools import partial
from pathlib import Path
from shutil import which

import table
from measure import Cost, Scratch, middle
from rack import BUILD, Node, Web

# Each with its goal in seconds, inside the node.
QUERIES = {"lead 2006": 1.5e-3, "lead": 1.5e-3, "velvet snare 2311": 1.5e-3, '"v lead dbl" café': 1.5e-3, "zzyzx": 2e-4}


HOLDERS = ("nas", "backup", "offsite")


def fill(place: Scratch, studio: Path, files: int) -> tuple[Node, Node]:
    nas, orgs = Node(place, "nas").start(), sorted(org.name for org in (studio / "nas").iterdir())
    for org in orgs:
        nas.run("org", "create", org)
    roots = sorted(studio.glob("nas/*/*"))
    held = place.cost(lambda: [nas.run("hold", f"{root.parent.name}/{root.name}", root) for root in roots])
    table.note(f"Hold {len(roots)} roots, in turn", table.shown(held))
    for name in HOLDERS[1:]:
        mirror = Node(place, name).start()
        for org in orgs:
            mirror.join(nas, org).run("mirror", org, studio / name / org)
    place.until(partial(nas.counts, 3, files), pause=0.5)
    time.sleep(5)
    laptop = Node(place, "laptop")

    def catch_up() -> None:
        laptop.start()
        for org in orgs:
            laptop.join(nas, org)
        place.until(partial(laptop.counts, 3, files), pause=0.05)

    table.within("A new node catches up", place.cost(catch_up), 20)
    return nas, laptop


def rest(place: Scratch) -> None:
    time.sleep(20)
    cost = place.cost(partial(time.sleep, 30))
    for name, role in {"laptop": "with no bytes", "nas": "the holder", "backup": "a mirror"}.items():
        table.at_most(f"Memory at rest, {role}", place.daemons[name].memory("VmRSS"), 600e6, table.megabytes)
    table.at_most("CPU at rest, of the busiest node", max(cost.cpus.values()) / cost.wall, 0.01, table.percent)


def ask(laptop: Node, studio: Path) -> None:
    place, sha256 = laptop.place, laptop.json("search", "lead")["hits"][0]["sha256"]
    for query, goal in (QUERIES | {f"sha:{sha256[:8]}": 6e-6}).items():
        table.at_most(f"`{query}`, inside the node", laptop.probe("search", query, runs=1001)["inside"], goal)
    if which("plocate"):
        index = place.top / "plocate.db"
        place.run("updatedb", "-l", "no", "--prunepaths", "", "--prunefs", "", "-U", studio / "nas", "-o", index)
        for query in ("lead 2006", "lead"):
            theirs = place.time("plocate", "-d", index, "-i", "-c", *query.split(), runs=5).without(*place.daemons)
            ours = laptop.time("search", query, runs=21).without(*HOLDERS)
            table.beside(f"`surety search {query}`", ours, "plocate", theirs, 5)
    status = laptop.json("status")
    table.within("`surety copies`", laptop.time("copies", runs=21).without(*HOLDERS), 0.02)
    scrape = place.cost(partial(Web(status["metrics"]).ask, "/metrics"), 21)
    table.within("A scrape of `/metrics`", scrape.without(*HOLDERS), 0.02)
    table.at_most("The registry on disk", status["registry_bytes"], 120e6, table.megabytes)


def first_answers(node: Node) -> Cost:
    def job() -> None:
        node.start().run("search", "lead 2006")
        node.run("copies")

    cost = node.place.cost(job)
    node.place.stop(node.name)
    return cost


def measure(place: Scratch, seed: int, files: int, kept_in: Path | None) -> None:
    studio = (kept_in or place.top).resolve() / f"studio-{seed}-{files}"
    for holder in HOLDERS:
        if not (studio / holder).exists():
            place.run(BUILD / "examples" / "studio", studio / holder, "--seed", seed, "--files", files)
    nas, laptop = fill(place, studio, files)
    rest(place)
    ask(laptop, studio)
    find = place.time("find", studio / "nas", "-printf", "%s", runs=3).without(*place.daemons)
    table.beside("A walk that finds no change", nas.time("sync", runs=3), "find", find, 1 / 1.5)
    place.stop(*place.daemons)
    for node, role in ((laptop, "with no bytes"), (nas, "the holder")):
        databases = list(node.data.glob("*.redb"))
        place.run("cat", *databases, keeps_output=False)
        table.within(f"Start to first search and report, {role}", middle(partial(first_answers, node)), 1)
        table.note(f"Both databases, {role}", table.megabytes(sum(file.stat().st_blocks * 512 for file in databases)))
