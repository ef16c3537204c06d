"""Nodes of a release build, on loopback."""

import json
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from measure import Cost, Scratch, Word

BUILD = Path(__file__).resolve().parents[2] / "target" / "release"
SURETY = BUILD / "surety"
ANY_PORT = "127.0.0.1:0"


class Node:
    def __init__(self, place: Scratch, name: str) -> None:
        self.place, self.name, self.data = place, name, place.top / name

    def launch(self, *words: Word) -> "Node":
        self.place.start(self.name, SURETY, "--data", self.data, *words)
        self.place.until((self.data / "api_addr").exists)
        return self

    def start(self, *flags: Word, verb: str = "node") -> "Node":
        ports = [word for door in ("api", "peer", "metrics") for word in (f"--{door}", ANY_PORT)]
        return self.launch(*verb.split(), "--name", self.name, *ports, *flags)

    def run(self, *words: Word) -> str:
        return self.place.run(SURETY, "--data", self.data, *words)

    def json(self, *words: Word) -> Any:
        return json.loads(self.run(*words, "--json"))

    def time(self, *words: Word, runs: int = 1) -> Cost:
        return self.place.time(SURETY, "--data", self.data, *words, runs=runs)

    def probe(self, *call: Word, runs: int = 1) -> dict[str, float]:
        """The median seconds of a gRPC call: `whole`, and for a search `inside` the node."""
        return dict(json.loads(self.place.run(BUILD / "examples" / "probe", self.data, "--runs", runs, *call)))

    def found(self) -> "Node":
        """Starts the org `home`, in which one copy is enough until a job asks for more."""
        self.run("org", "create", "home")
        self.need(1)
        return self

    def need(self, copies: int) -> None:
        self.run("policy", "set", "home", "--min-verified", copies)

    def join(self, owner: "Node", org: str = "home") -> "Node":
        self.run("join", owner.run("invite", org).strip())
        return self

    def counts(self, copies: int, files: int, *scope: str) -> bool:
        return bool(self.json("copies", *scope)["files_by_copies"] == {str(copies): files})

    def replicate(self, files: int) -> Cost:
        """From the change of policy until this node has, and counts, the second copy of every file."""

        def job() -> None:
            self.need(2)
            self.run("sync")
            self.place.until(partial(self.counts, 2, files), pause=0.05)

        return self.place.cost(job)


class Web:
    """One HTTP connection that is kept open."""

    def __init__(self, address: str, headers: dict[str, str] | None = None) -> None:
        self.connection, self.headers, self.cookie = HTTPConnection(address.strip()), headers or {}, ""

    def ask(self, path: str, body: str | None = None, kind: str = "application/json") -> bytes:
        headers = {"content-type": kind, "cookie": self.cookie, **self.headers}
        self.connection.request("GET" if body is None else "POST", path, body, headers)
        response = self.connection.getresponse()
        answer = response.read()
        if response.status >= 400:
            raise RuntimeError(f"{path} gave {response.status}: {answer[:500]!r}")
        self.cookie = response.getheader("set-cookie", self.cookie).split(";")[0]
        return answer

    def json(self, path: str, body: object = None) -> Any:
        return json.loads(self.ask(path, None if body is None else json.dumps(body)) or "null")
