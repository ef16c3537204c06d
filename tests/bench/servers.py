"""Syncthing and MinIO, on loopback, with all that calls out turned off."""

import re
import socket
from functools import partial
from pathlib import Path

from measure import Scratch
from rack import Web

SYNCTHING_SETTINGS = """<configuration version="37">
  {devices}
  <gui enabled="true"><address>127.0.0.1:{api}</address><apikey>bench</apikey></gui>
  <options>
    <listenAddress>tcp://127.0.0.1:{port}</listenAddress><reconnectionIntervalS>5</reconnectionIntervalS>
    <globalAnnounceEnabled>false</globalAnnounceEnabled><localAnnounceEnabled>false</localAnnounceEnabled>
    <relaysEnabled>false</relaysEnabled><natEnabled>false</natEnabled><urAccepted>-1</urAccepted>
    <crashReportingEnabled>false</crashReportingEnabled><autoUpgradeIntervalH>0</autoUpgradeIntervalH>
    <setLowPriority>false</setLowPriority>
  </options>
</configuration>"""
SYNCTHING_DEVICE = '<device id="{id}" compression="never"><address>tcp://127.0.0.1:{port}</address></device>'


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Syncthings:
    """Two devices that are connected, and have no folder yet."""

    NAMES = ("syncthing-0", "syncthing-1")

    def __init__(self, place: Scratch) -> None:
        self.place, self.ids, self.apis = place, [], []
        homes, ports = [place.top / name for name in self.NAMES], [free_port(), free_port()]
        for home in homes:
            place.run("syncthing", "generate", "--home", home)
            self.ids.append(re.findall(r'<device id="([-A-Z0-9]{63})"', (home / "config.xml").read_text())[0])
        devices = "".join(SYNCTHING_DEVICE.format(id=own, port=port) for own, port in zip(self.ids, ports))
        # Without this, the process that is started only watches over another.
        place.environment["STMONITORED"] = "yes"
        for home, port in zip(homes, ports):
            api = free_port()
            (home / "config.xml").write_text(SYNCTHING_SETTINGS.format(devices=devices, api=api, port=port))
            place.start(home.name, "syncthing", "serve", "--home", home, "--no-browser", "--no-upgrade")
            place.until(partial(listens, api), pause=0.05)
            self.apis.append(Web(f"127.0.0.1:{api}", {"x-api-key": "bench"}))
        place.until(
            lambda: self.apis[0].json("/rest/system/connections")["connections"][self.ids[1]]["connected"], 0.05
        )

    def share(self, device: int, folder: Path, files: int) -> None:
        """Returns once the device has that many files. Its delay after a change is cut from 10 s to 0.1."""
        api, devices = self.apis[device], [{"deviceID": own} for own in self.ids]
        settings = {"id": "all", "path": str(folder), "devices": devices, "fsWatcherDelayS": 0.1}
        api.json("/rest/config/folders", settings)
        self.place.until(lambda: api.json("/rest/db/status?folder=all")["localFiles"] >= files, pause=0.1)


def start_minio(place: Scratch) -> None:
    """Later commands of Surety and rclone find it through their environment."""
    port, user, password = free_port(), "bench", "benchbench"
    place.environment.pop("AWS_CA_BUNDLE", None)
    place.environment |= {
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "RCLONE_CONFIG": "/dev/null",
        # These make it a tenth faster than its defaults.
        "RCLONE_TRANSFERS": "16",
        "RCLONE_CHECKERS": "16",
        "RCLONE_S3_CHUNK_SIZE": "16M",
        "RCLONE_S3_PROVIDER": "Minio",
        "RCLONE_S3_ENV_AUTH": "true",
        "RCLONE_S3_ENDPOINT": f"http://127.0.0.1:{port}",
        "SURETY_ENDPOINT": f"http://127.0.0.1:{port}",
    }
    place.start("minio", "minio", "server", place.top / "minio", "--address", f"127.0.0.1:{port}")
    place.until(partial(listens, port), pause=0.05)
