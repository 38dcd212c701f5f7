"""A real S3-compatible server for tests: SeaweedFS on loopback, with its telemetry off."""

import json
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pyarrow.fs import S3FileSystem

from support.ray import free_port, wait_until

BUCKET = "my-bucket"


@contextmanager
def s3_server():
    """Yield the environment variables under which s3://my-bucket exists and can be written."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    ports = {}
    for part in ("master", "volume", "filer", "s3"):
        ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        user = {
            "name": "test",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *("weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(f"-dir={folder}", f"-s3.config={folder}/users.json", "-s3.port.iceberg=0"),
            *(f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=50MiB"),
            *("-master.electionTimeout=1s", *(f"-{name}={port}" for name, port in ports.items())),
        ]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        store = S3FileSystem(
            access_key=key,
            secret_key=secret,
            region=env["AWS_REGION"],
            endpoint_override=env["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

        def takes_a_file():
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError):
                store.create_dir(BUCKET)
                with store.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"ready" * 1000)
                store.delete_file(f"{BUCKET}/ready")
                return True

        try:
            wait_until(takes_a_file, "the S3 server")
            yield env
        finally:
            server.kill()
            server.wait()
