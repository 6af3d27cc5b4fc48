"""A real S3 server on loopback: SeaweedFS where it is installed, and else moto's."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def environment_for(port):
    """Point clients at a server on loopback, and at nothing else."""
    return KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    def __init__(self, folder):
        self.folder, self.ports = Path(folder), free_ports(8)
        self.weed = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin")
        self.environment = environment_for(self.ports[0])

    def _command(self):
        if not self.weed:
            return [
                sys.executable,
                "-m",
                "moto.server",
                "-H",
                "127.0.0.1",
                "-p",
                str(self.ports[0]),
            ]
        user = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}]}
        users = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (self.folder / "users.json").write_text(json.dumps(users))
        names = [f"{n}.port{g}" for n in ("s3", "master", "volume", "filer") for g in ("", ".grpc")]
        return [
            *(self.weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."),
            *("-s3.config=users.json", "-master.volumeSizeLimitMB=4096", "-volume.max=100"),
            *("-master.telemetry=false", "-s3.port.iceberg=0"),
            *(f"-{name}={port}" for name, port in zip(names, self.ports, strict=True)),
        ]

    def start(self):
        # SeaweedFS adds seven volumes at a time, and in its first 15 s that holds up uploads.
        settings = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command(), cwd=self.folder, env=settings, stdout=log, stderr=log
            )
        client = botocore.session.get_session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )

        def put(number):
            return client.put_object(Bucket="bucket", Key=f"ready-{number}", Body=b"ready")

        deadline = time.monotonic() + 90
        with closing(client):
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    if not client.list_buckets()["Buckets"]:
                        client.create_bucket(Bucket="bucket")
                    # The first uploads that it gets side by side can fail.
                    with ThreadPoolExecutor(8) as pool:
                        return list(pool.map(put, range(8)))
                except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                    time.sleep(0.2)
        self.kill()
        raise RuntimeError((self.folder / "log").read_text()[-2000:])

    def kill(self):
        self.process.kill()
        self.process.wait()
