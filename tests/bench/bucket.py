"""A bucket on MinIO, beside rclone."""

import table
from corpus import Corpus
from measure import Cost, Scratch
from rack import SURETY, Node
from servers import start_minio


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
    restore = place.time(SURETY, "s3", "restore", secrecy, "home/files", back)
    place.run("diff", "-r", data.top, back)
    place.remove("back")
    return upload, scrub, restore


def measure(place: Scratch, data: Corpus, size: str, is_encrypted: bool = False) -> None:
    upload, scrub, restore = surety(place, data, is_encrypted)
    place.run("rclone", "mkdir", ":s3:rclone")
    data.warm()
    copy, is_large = place.time("rclone", "copy", "--s3-no-check-bucket", data.top, ":s3:rclone"), size == "LARGE"
    table.beside(f"Upload {size}", upload, "rclone", copy, 1.5 if is_large else 1)
    for whose, ours, theirs, goal in (
        ("the manager", upload.cpus["manager"], copy.cpus["commands"], 2 if is_large else None),
        ("MinIO", upload.cpus["minio"], copy.cpus["minio"], None),
    ):
        table.ratio(f"…in CPU of {whose}", table.seconds(ours), f"rclone: {table.seconds(theirs)}", theirs / ours, goal)
    table.beside(f"Scrub {size}", scrub, "rclone", place.time("rclone", "check", "--download", data.top, ":s3:rclone"))
    table.beside(f"Restore {size}", restore, "rclone", place.time("rclone", "copy", ":s3:rclone", place.top / "back"))
