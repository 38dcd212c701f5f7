"""The manifests as kustomize renders them, and a real Kubernetes API server on loopback to judge them."""

import contextlib
import functools
import gzip
import secrets
import shutil
import subprocess

import pytest
import yaml

from support.ray import ROOT, free_port
from support.serving import wait_slowly

OVERLAYS = ["cpu", "gpu"]
ROLLOUTS = sorted({path.name for path in (ROOT / "k8s" / "overlays").iterdir()} - {*OVERLAYS})


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not on PATH")


@functools.cache
def _rendered(overlay):
    require("kubectl")
    return subprocess.check_output(["kubectl", "kustomize", ROOT / "k8s" / "overlays" / overlay], text=True)


def render(overlay):
    """An overlay's resources by kind. A rollout's second service goes under "candidate"."""
    resources = list(yaml.safe_load_all(_rendered(overlay)))
    by_kind = {"candidate" if "candidate" in x["metadata"]["name"] else x["kind"]: x for x in resources}
    assert len(by_kind) == len(resources)
    return by_kind


def cluster_specs(resources):
    return {
        "RayCluster": resources["RayCluster"]["spec"],
        "RayJob": resources["RayJob"]["spec"]["rayClusterSpec"],
        "RayService": resources["RayService"]["spec"]["rayClusterConfig"],
    }


def ray_pods(spec):
    return [group["template"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def all_pods(resources):
    pods = [pod for spec in cluster_specs(resources).values() for pod in ray_pods(spec)]
    return [*pods, resources["RayJob"]["spec"]["submitterPodTemplate"]]


@contextlib.contextmanager
def _running(command, log):
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=log.parent, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def api_server(folder, crds):
    """Yield `kubectl(*arguments, text=stdin)` for a server that knows the `crds`."""
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    token, port = secrets.token_hex(16), free_port()
    store, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()  # so that the user's own clusters are out of reach
    subprocess.run(["openssl", "genrsa", "-out", folder / "sa.key", "2048"], check=True, capture_output=True)
    etcd = f"etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={store}"
    etcd += f" --advertise-client-urls={store} --listen-peer-urls={peer}"
    server = f"""kube-apiserver --etcd-servers={store} --secure-port={port} --cert-dir=certs
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24
        --service-account-issuer=local --service-account-key-file=sa.key
        --service-account-signing-key-file=sa.key"""
    client = f"""kubectl --kubeconfig=kubeconfig --cache-dir=cache --server=https://127.0.0.1:{port}
        --certificate-authority=certs/apiserver.crt --token={token}"""

    def kubectl(*arguments, text=""):
        command = [*client.split(), *arguments]
        return subprocess.run(command, cwd=folder, input=text, capture_output=True, text=True, timeout=300)

    log = folder / "apiserver.log"
    with _running(etcd.split(), folder / "etcd.log"), _running(server.split(), log) as process:

        def ready():
            assert process.poll() is None, log.read_text()
            return kubectl("get", "--raw", "/readyz").returncode == 0

        wait_slowly(ready, "the API server")
        for path in crds:  # too large for a plain apply
            text = gzip.decompress(path.read_bytes()).decode() if path.suffix == ".gz" else path.read_text()
            kubectl("apply", "--server-side", "-f", "-", text=text).check_returncode()
        kubectl("wait", "--for=condition=Established", "--timeout=200s", "crd", "--all").check_returncode()
        yield kubectl
