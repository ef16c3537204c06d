"""Each feature through each interface, on awkward inputs of the usual size and of ten times that."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from shutil import which
from urllib.parse import quote

import bucket
import corpus
import table
from corpus import Corpus, Plan
from measure import Scratch, scratch
from rack import ANY_PORT, Node, Web

# The files, and the number of nodes, at a scale.
SHAPES: dict[str, Callable[[int], tuple[Plan, int]]] = {
    "huge": lambda scale: ([("take-0", scale * 500 * corpus.MIB)], 2),
    "tiny": lambda scale: (corpus.tiny(scale * 20_000), 2),
    "flat": lambda scale: (corpus.tiny(scale * 20_000, per_folder=scale * 20_000), 2),
    "deep": lambda scale: (corpus.deep(scale * 25), 2),
    "holders": lambda scale: (corpus.tiny(2000), scale * 5),
}
# A bucket sees neither folders nor holders, and 200,000 objects take MinIO a quarter of an hour.
IN_BUCKET = ("huge", "deep")
BUCKET_JOBS = ("Upload to an encrypted bucket", "`scrub` of that bucket", "`s3 restore`")
RUNS = 5

Times = Iterator[tuple[str, float]]


def questions(nas: Node, file: str) -> Times:
    for words in ("status", "search take", "where FILE", "history FILE", "copies", "holders", "policy check"):
        yield f"`{words}`", nas.time(*words.replace("FILE", file).split(), runs=RUNS).wall
    for call in (("status",), ("report",), ("search", "take"), ("locate", file)):
        yield f"gRPC {call[0].title()}", nas.probe(*call, runs=RUNS)["whole"]
    yield "A node's `/metrics`", nas.place.cost(partial(Web(nas.json("status")["metrics"]).ask, "/metrics"), RUNS).wall


def call_tool(api: Web, name: str, arguments: dict[str, str]) -> None:
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    answer = api.ask("/mcp", json.dumps(call))
    if b'"structuredContent"' not in answer:
        raise RuntimeError(f"{name} gave {answer[:500]!r}")


def control_plane(place: Scratch, nodes: list[Node], file: str) -> Times:
    serve = Node(place, "serve").launch("serve", "--listen", ANY_PORT, "--from", *(node.data for node in nodes))
    address, key = ((serve.data / name).read_text().strip() for name in ("api_addr", "api_key"))
    api = Web(address, {"authorization": f"Bearer {key}", "accept": "application/json, text/event-stream"})
    browser = Web(address)
    browser.ask("/sign-in", f"token={quote(key)}", "application/x-www-form-urlencoded")
    actions = {
        "SEARCH": {"query": "take"},
        "LOCATIONS": {"file": file},
        "COPIES": {},
        "HOLDERS": {},
        "POLICY_CHECK": {},
    }
    pages = {"Health": "/", "Search": "/search?q=take", "File": f"/file?{quote(file)}"}
    jobs: dict[str, Callable[[], object]] = {"`/metrics` of `serve`": partial(api.ask, "/metrics")}
    jobs |= {f"HTTP {name}": partial(api.json, f"/api/v1/actions/FILES_{name}", body) for name, body in actions.items()}
    jobs |= {f"MCP {name}": partial(call_tool, api, f"FILES_{name}", actions[name]) for name in ("SEARCH", "COPIES")}
    jobs |= {f"{name} page": partial(browser.ask, path) for name, path in pages.items()}
    for name, job in jobs.items():
        yield name, place.cost(job, RUNS).wall
    place.stop("serve")


def features(place: Scratch, data: Corpus, holders: int, peaks: list[int]) -> Times:
    def command(node: Node, *words: str) -> float:
        cost = node.time(*words)
        peaks.append(cost.peak_bytes)
        return cost.wall

    nas, file, out = Node(place, "nas").start().found(), f"home/files/{data.names[-1]}", str(place.top / "out")
    others = [Node(place, f"other-{number}").start().join(nas) for number in range(holders - 2)]
    yield "`hold`", command(nas, "hold", "home/files", str(data.top))
    yield "`sync`, with no change", command(nas, "sync")
    yield "`scrub`", command(nas, "scrub")
    keeper = Node(place, "keeper").start("--replicate", "1TB")
    yield "`join`", command(keeper, "join", nas.run("invite", "home").strip())
    replication = keeper.replicate(len(data.names))
    peaks.append(replication.peak_bytes)
    yield "Replicate", replication.wall
    yield "`challenge`", command(nas, "challenge")
    yield from questions(nas, file)
    yield from control_plane(place, [nas, keeper, *others], file)
    yield "CPU of `nas` in a second of rest", place.cost(partial(time.sleep, 3)).cpus["nas"] / 3
    yield "`get`", command(keeper, "get", file, "-o", "/dev/null")
    yield "`repair`, with no damage", command(nas, "repair", "home/files")
    yield "`restore`", command(keeper, "restore", "home/files", out)
    yield "`rm -r` of the restored files, to compare", place.time("rm", "-r", out).wall
    keeper.need(1)
    yield "`evict`", command(keeper, "evict", "home/files")
    yield "`pin`", command(keeper, "pin", "home/files", out)
    yield "`unpin`", command(keeper, "unpin", "home/files")
    yield "`put`", command(keeper, "put", str(data.top / data.names[-1]), "home/drop/")
    yield "`prune`", command(keeper, "prune")
    yield "`shards add`", command(nas, "shards", "add", "home", str(data.top / data.names[-1]), "--name", "set")
    yield "`shards fetch`", command(keeper, "shards", "fetch", "home/set")
    yield "`shards export`", command(keeper, "shards", "export", "home/set", "-")


def column(shape: str, scale: int, random: Random) -> dict[str, str]:
    plan, holders = SHAPES[shape](scale)
    with scratch() as place:
        data, peaks = corpus.write(place.top / "data", plan, random), list[int]()
        cells = {name: table.seconds(span) for name, span in features(place, data, holders, peaks)}
        if shape in IN_BUCKET and which("minio") and which("rclone"):
            place.stop(*place.daemons)
            place.remove("nas", "keeper")
            costs = bucket.surety(place, data, is_encrypted=True)
            cells |= {name: table.seconds(cost.wall) for name, cost in zip(BUCKET_JOBS, costs)}
            peaks += [cost.peak_bytes for cost in costs]
        return cells | {"Peak memory": table.megabytes(max(peaks))}


def measure(shapes: list[str], random: Random) -> None:
    pairs = [[column(shape, scale, random) for scale in (1, 10)] for shape in shapes]
    table.heading("The usual size → ten times that", "Job", *shapes)
    for job in max((usual for usual, _ in pairs), key=len):
        table.row(job, *(f"{usual[job]} → {tenfold[job]}" if job in usual else "" for usual, tenfold in pairs))
