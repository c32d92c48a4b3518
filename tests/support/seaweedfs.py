"""A real S3 server on loopback: SeaweedFS, with one bucket and one pair of keys."""

import json
import subprocess
import tempfile

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from reach_workers.devstack.system import free_port
from tests.support.fleet import eventually
from tests.support.programs import need

KEY, SECRET, BUCKET = "reach", "a/secret+with/signs", "files"


class SeaweedFs:
    """Keys and endpoint are always given, so that no library looks for a cloud's metadata service."""

    def __init__(self):
        weed = need("weed")
        self._folder = tempfile.TemporaryDirectory(prefix="weed-")  # a short path, for its sockets
        folder, port = self._folder.name, free_port()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        with open(f"{folder}/s3.json", "w") as file:  # noqa: PTH123
            json.dump({"identities": [{"name": KEY, "credentials": credentials, "actions": ["Admin"]}]}, file)
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # which elects itself sooner
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 16,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.port": port,
            "s3.port.iceberg": 0,
            **{f"{part}.port": free_port() for part in ("master", "volume", "filer")},
            **{f"{part}.port.grpc": free_port() for part in ("master", "volume", "filer", "s3")},
            **{f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("filer", "s3")},
        }
        command = [
            weed,
            f"-logdir={folder}",
            "server",
            *(f"-{name}={each}" for name, each in options.items()),
        ]
        self._process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        endpoint = f"http://127.0.0.1:{port}"
        self.url = f"s3://{KEY}:{SECRET}@{BUCKET}/reach?endpoint={endpoint}"
        self.s3 = boto3.client(
            "s3",
            endpoint_url=endpoint,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="standard"),
        )

    def __enter__(self):
        try:
            eventually(self._made_bucket, 90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _made_bucket(self):
        assert self._process.poll() is None, "SeaweedFS has exited"
        try:
            return self.s3.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            return None

    def wait_for_writes(self):
        """After its first write, it holds up the others until it is 15 seconds old."""
        for _ in range(2):
            self.s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))

    def names(self):
        return [each["Key"] for each in self.s3.list_objects_v2(Bucket=BUCKET).get("Contents", ())]
