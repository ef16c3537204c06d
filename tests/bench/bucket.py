"""A bucket on MinIO, beside rclone."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from shutil import which

import table
from corpus import Corpus
from folders import Costs, on_each_file
from measure import Cost, Scratch, median, scratch
from rack import SURETY, Node
from servers import start_minio

JOBS = ("Upload", "Scrub", "Restore")


def surety(place: Scratch, data: Corpus, is_encrypted: bool) -> tuple[Cost, Cost, Cost]:
    """An upload, a scrub and a restore. MinIO is left running."""
    start_minio(place)
    back, passphrase = place.top / "back", place.top / "passphrase"
    passphrase.write_text("a passphrase")
    secrecy = f"--passphrase-file={passphrase}" if is_encrypted else "--plain"
    place.environment["SURETY_BUCKET"] = "surety"
    place.run("rclone", "mkdir", ":s3:surety")

    source = Node(place, "source").start().found()
    source.run("hold", "home/files", data.top)
    flags = ("--site", "cloud", "--replicate", "1TB", "--read-budget", "unlimited", secrecy)
    manager = Node(place, "manager").start(*flags, verb="s3 run").join(source)
    data.warm()
    upload, scrub = manager.replicate(len(data.names)), manager.time("scrub")
    place.stop("manager", "source")
    data.warm()
    restore = place.time(SURETY, "s3", "restore", secrecy, "home/files", back)
    place.run("diff", "-r", data.top, back)
    place.remove("back")
    return upload, scrub, restore


def bare(place: Scratch, data: Corpus, is_large: bool) -> Cost:
    """curl's unsigned requests, which have no checksum. Large files are hashed twice meanwhile, as by a source and
    a manager; small ones are read back."""
    url, keys = f"{place.environment['SURETY_ENDPOINT']}/bare", "{MINIO_ROOT_USER}:{MINIO_ROOT_PASSWORD}"
    rights = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "arn:aws:s3:::bare/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rights]})
    signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "-u", keys.format_map(place.environment))
    digest = f"x-amz-content-sha256: {hashlib.sha256(policy.encode()).hexdigest()}"
    curl = ("curl", "--no-progress-meter", "--fail", "--fail-early", "--parallel", "--parallel-max", 32)
    place.run("rclone", "mkdir", ":s3:bare")
    place.run(*curl, *signed, "-X", "PUT", "-H", digest, "--data", policy, f"{url}?policy=")
    puts, gets = place.top / "puts", place.top / "gets"
    puts.write_text("".join(f"url={url}/{name}\nupload-file={data.top / name}\n" for name in data.names))
    gets.write_text("".join(f"url={url}/{name}\n" for name in data.names))

    def job() -> None:
        with ThreadPoolExecutor() as threads:
            hashing = on_each_file(data, "openssl dgst -sha256 @")
            hashes = [threads.submit(place.run, *hashing) for _ in range(2 if is_large else 0)]
            for requests in [puts] if is_large else [puts, gets]:
                place.run(*curl, "--parallel-immediate", "-H", "Expect:", "-K", requests, keeps_output=False)
            for done in hashes:
                done.result()

    data.warm()
    return place.cost(job)


def all_jobs(data: Corpus, is_large: bool, is_encrypted: bool) -> Costs:
    with scratch() as place:
        costs = {(job, "Surety"): cost for job, cost in zip(JOBS, surety(place, data, is_encrypted), strict=True)}
        place.run("rclone", "mkdir", ":s3:rclone")
        data.warm()
        costs["Upload", "rclone"] = place.time("rclone", "copy", "--s3-no-check-bucket", data.top, ":s3:rclone")
        if which("curl") and which("openssl"):
            costs["Upload", "the bare parts"] = bare(place, data, is_large)
        costs["Scrub", "rclone"] = place.time("rclone", "check", "--download", data.top, ":s3:rclone")
        data.warm()
        costs["Restore", "rclone"] = place.time("rclone", "copy", ":s3:rclone", place.top / "back")
        return costs


def measure(data: Corpus, size: str, is_encrypted: bool = False) -> None:
    is_large = size == "LARGE"
    # MinIO's share of one large upload varies by half.
    runs = [all_jobs(data, is_large, is_encrypted) for _ in range(3 if is_large else 1)]
    costs = {key: median(run[key] for run in runs) for key in runs[0]}
    upload, copy = costs["Upload", "Surety"], costs["Upload", "rclone"]
    table.beside(f"Upload {size}", upload, "rclone", copy, 1.5 if is_large else 1)
    for whose, ours, theirs, goal in (
        ("the manager", upload.cpus["manager"], copy.cpus["commands"], 2 if is_large else None),
        ("MinIO", upload.cpus["minio"], copy.cpus["minio"], None),
    ):
        table.ratio(f"…in CPU of {whose}", table.seconds(ours), f"rclone: {table.seconds(theirs)}", theirs / ours, goal)
    for job, peer in (("Upload", "the bare parts"), ("Scrub", "rclone"), ("Restore", "rclone")):
        if (job, peer) in costs:
            table.beside(f"{job} {size}", costs[job, "Surety"], peer, costs[job, peer])
