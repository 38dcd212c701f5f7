"""A real API server, with KubeRay's schemas, judges the overlays."""

from pathlib import Path

import pytest
import yaml

from support.kubernetes import OVERLAYS, ROLLOUTS, all_pods, api_server, cluster_specs, render

ROUTE_SCHEMA = Path(__file__).with_name("httproute.yaml")


@pytest.fixture(scope="module")
def submit(shared, tmp_path_factory):
    crds = sorted((shared / "kuberay-crds").glob("*.yaml.gz"))
    assert len(crds) == 3
    with api_server(tmp_path_factory.mktemp("apiserver"), [*crds, ROUTE_SCHEMA]) as kubectl:
        for command in (
            "create namespace maskllm",
            "label namespace maskllm pod-security.kubernetes.io/enforce=restricted",
            "create serviceaccount default --namespace maskllm",  # no controller runs to make it
        ):
            kubectl(*command.split()).check_returncode()
        apply = ["apply", "--dry-run=server", "--validate=strict", "--namespace=maskllm", "-f", "-"]
        yield lambda *resources: kubectl(*apply, text=yaml.safe_dump_all(resources))


def as_pod(template, name="pod"):
    """The operator makes pods of the templates, and only then does the server look closely at them."""
    metadata = template["metadata"] | {"name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_overlay_and_its_pods_are_accepted(submit, overlay):
    resources = render(overlay)
    pods = [as_pod(template, f"pod-{index}") for index, template in enumerate(all_pods(resources))]
    result = submit(*resources.values(), *pods)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("created (server dry run)") == 5 + 7


@pytest.mark.parametrize("overlay", ROLLOUTS)
def test_a_rollout_is_accepted(submit, overlay):
    resources = render(overlay)
    result = submit(*resources.values())
    assert (result.returncode, result.stderr, result.stdout.count("created (server dry run)")) == (0, "", 7)
    resources["HTTPRoute"]["spec"]["rules"][0]["backendRefs"][0]["wieght"] = 1
    assert "unknown field" in submit(resources["HTTPRoute"]).stderr


@pytest.mark.parametrize("kind", ["RayCluster", "RayJob", "RayService"])
def test_a_misspelt_field_is_rejected(submit, kind):
    resources = render("cpu")
    group = cluster_specs(resources)[kind]["workerGroupSpecs"][0]
    group["maxReplcas"] = group.pop("maxReplicas")
    result = submit(resources[kind])
    assert result.returncode != 0
    assert "unknown field" in result.stderr
    assert "maxReplcas" in result.stderr


def test_a_pod_that_may_run_as_root_is_rejected(submit):
    template = all_pods(render("cpu"))[0]
    del template["spec"]["securityContext"]["runAsNonRoot"]
    assert "violates PodSecurity" in submit(as_pod(template)).stderr
