"""What an API server accepts although it is wrong."""

import math
import re
import shlex
import tomllib

import pytest
import yaml

from maskllm.config.serve import SURGE_PERCENT, DeploymentOptions
from ray_jobs.cli import parse
from support.kubernetes import OVERLAYS, ROLLOUTS, all_pods, cluster_specs, ray_pods, render
from support.ray import ROOT

DOCKERFILE = (ROOT / "k8s" / "Dockerfile").read_text()
CACHES = ("XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@pytest.fixture(params=OVERLAYS)
def resources(request):
    return render(request.param)


def worker_limits(spec):
    (group,) = spec["workerGroupSpecs"]
    return group, group["template"]["spec"]["containers"][0]["resources"]["limits"]


def test_the_image_the_package_and_the_manifests_name_one_ray(resources):
    (version,) = re.findall(r"ray==(\S+)", DOCKERFILE)
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line.rpartition("==")[2] for line in dependencies if line.startswith("ray[")] == [version]
    assert {spec["rayVersion"] for spec in cluster_specs(resources).values()} == {version}
    assert len({pod["spec"]["containers"][0]["image"] for pod in all_pods(resources)}) == 1


def test_the_job_asks_for_what_its_workers_have(resources):
    _, config, _ = parse(shlex.split(resources["RayJob"]["spec"]["entrypoint"])[3:])
    group, limits = worker_limits(cluster_specs(resources)["RayJob"])
    assert config.workers <= group["minReplicas"] * int(limits.get("nvidia.com/gpu", limits["cpu"]))
    assert config.out.startswith("/data/")


def test_the_service_has_room_to_scale(resources):
    (application,) = yaml.safe_load(resources["RayService"]["spec"]["serveConfigV2"])["applications"]
    config = DeploymentOptions(**application["args"])
    group, limits = worker_limits(cluster_specs(resources)["RayService"])
    room = group["maxReplicas"] * int(limits["nvidia.com/gpu" if config.device == "cuda" else "cpu"])
    surge = math.ceil(config.max_replicas * SURGE_PERCENT / 100)
    assert config.replicas < config.max_replicas <= room // config.tensor_parallel - surge


@pytest.mark.parametrize("overlay", ROLLOUTS)
def test_a_rollout_adds_a_like_service_and_routes_to_both(overlay):
    resources = render(overlay)
    candidate, route = resources.pop("candidate"), resources.pop("HTTPRoute")
    assert resources == render("gpu")
    services = resources["RayService"], candidate
    old, new = (yaml.safe_load(one["spec"]["serveConfigV2"])["applications"][0]["args"] for one in services)
    assert {name for name in old | new if old.get(name) != new.get(name)} == {"model", "replicas"}
    assert ray_pods(candidate["spec"]["rayClusterConfig"]) == ray_pods(cluster_specs(resources)["RayService"])
    (rule,) = route["spec"]["rules"]
    mirrored = [step["requestMirror"]["backendRef"] for step in rule.get("filters", [])]
    assert len(mirrored) == (overlay == "mirror")
    targets = [(target["name"], target["port"]) for target in rule["backendRefs"] + mirrored]
    assert targets == [(f"{service['metadata']['name']}-serve-svc", 8000) for service in services]
    assert route["metadata"]["namespace"] == candidate["metadata"]["namespace"] == "maskllm"


def test_every_ray_pod_has_the_storage_and_only_the_service_has_its_key(resources):
    claim = resources["PersistentVolumeClaim"]["metadata"]["name"]
    for kind, spec in cluster_specs(resources).items():
        for pod in ray_pods(spec):
            (container,) = pod["spec"]["containers"]
            volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
            assert mounts["/data"]["persistentVolumeClaim"]["claimName"] == claim
            assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
            assert "memory" in container["resources"]["limits"]
            values = {variable["name"]: variable.get("value") for variable in container["env"]}
            assert all(values[name].startswith("/data/") for name in CACHES)
            drain = int(values["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
            assert 120 <= drain < pod["spec"]["terminationGracePeriodSeconds"]
            secrets = {
                v["name"]: v["valueFrom"]["secretKeyRef"] for v in container["env"] if "valueFrom" in v
            }
            required = {name for name, secret in secrets.items() if not secret.get("optional")}
            assert "HF_TOKEN" in secrets
            assert required == ({"MASKLLM_API_KEY"} if kind == "RayService" else set())


def test_the_head_sees_no_gpu_and_the_workers_see_theirs(resources):
    for spec in cluster_specs(resources).values():
        head, worker = (pod["spec"]["containers"][0]["env"] for pod in ray_pods(spec))
        assert spec["headGroupSpec"]["rayStartParams"]["num-gpus"] == "0"
        assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in head
        assert "NVIDIA_VISIBLE_DEVICES" not in {variable["name"] for variable in worker}


def test_only_the_model_api_is_open_to_other_pods(resources):
    policy = resources["NetworkPolicy"]["spec"]
    for pod in all_pods(resources):
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert [rule["ports"] for rule in policy["ingress"] if "from" not in rule] == [[{"port": 8000}]]
    for spec in cluster_specs(resources).values():
        assert spec["authOptions"] == {"mode": "token"}
        assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
