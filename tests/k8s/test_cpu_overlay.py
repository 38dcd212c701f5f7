"""The rendered CPU overlay's job and service, on a local Ray cluster of the same shape."""

import shlex
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml
from safetensors.torch import load_file

from maskllm.report.run import RunReport
from support.kubernetes import cluster_specs, ray_pods, render
from support.ray import ROOT, free_port, loopback_cluster, started_by, wait_until
from support.serving import ended, wait_slowly

KEY = "the-secret-key"


@pytest.mark.slow
def test_the_job_makes_a_model_and_the_service_answers_with_it(tiny_llama, tmp_path):
    resources = render("cpu")
    spec = cluster_specs(resources)["RayService"]
    (worker,) = ray_pods(spec)[1]["spec"]["containers"]

    def here(text):
        """The volume and the image's folder, on this machine."""
        return text.replace("/data/", f"{tmp_path}/data/").replace("/opt/maskllm/", f"{tmp_path}/image/")

    subprocess.run([sys.executable, ROOT / "scripts/demo_text.py", here("/opt/maskllm/demo.txt")], check=True)
    secrets = {"MASKLLM_API_KEY": KEY, "HF_TOKEN": ""}
    env = {item["name"]: here(item.get("value") or secrets[item["name"]]) for item in worker["env"]}
    env["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "30"  # on busy cores a proxy starts slowly
    # Here the nodes share one machine, with each other and with other servers.
    env |= {f"RAY_SERVE_{name}_PROXY_HTTP_PORT": str(free_port()) for name in ("WORKER", "FALLBACK")}
    head_cpus = int(spec["headGroupSpec"]["rayStartParams"]["num-cpus"])

    with loopback_cluster(head_cpus, [int(worker["resources"]["limits"]["cpu"])], env=env) as cluster:
        entrypoint = shlex.split(here(resources["RayJob"]["spec"]["entrypoint"]))
        job = cluster.ray("job", "submit", "--", *entrypoint, "--model", str(tiny_llama), "--steps", "4")
        assert job.returncode == 0, job.stdout + job.stderr
        run = tmp_path / "data/runs/trial"
        assert RunReport.load(run).steps == 4
        weight = load_file(run / "model/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
        assert ((weight != 0).view(-1, 4).sum(1) == 2).all()

        (agent,) = [word.partition("=")[2] for word in cluster.nodes[0].args if "agent-listen-port" in word]
        assert httpx.get(f"http://127.0.0.1:{agent}{worker['livenessProbe']['httpGet']['path']}").is_success

        # As the operator does it, through the dashboard; only the address differs.
        config = yaml.safe_load(here(resources["RayService"]["spec"]["serveConfigV2"]))
        config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
        applications = f"{cluster.jobs_url}/api/serve/applications/"
        token = {"Authorization": f"Bearer {cluster.env['RAY_AUTH_TOKEN']}"}
        httpx.put(applications, json=config, headers=token, timeout=300).raise_for_status()
        url = f"http://127.0.0.1:{env['RAY_SERVE_WORKER_PROXY_HTTP_PORT']}"  # the Service leaves out the head

        def ready():
            (state,) = httpx.get(applications, headers=token, timeout=300).json()["applications"].values()
            assert state["status"] != "DEPLOY_FAILED", state
            with suppress(httpx.TransportError):
                return state["status"] == "RUNNING" and httpx.get(f"{url}/health").is_success

        wait_slowly(ready, "the service")
        fronts = started_by(cluster.nodes[1].pid, "haproxy.cfg")
        assert fronts
        assert httpx.get(f"{url}/-/healthz").is_success  # the operator's probe
        assert httpx.get(f"{url}/-/routes").status_code == 401
        request = {"model": "maskllm", "prompt": "A class is", "max_tokens": 4, "temperature": 0}
        assert httpx.post(f"{url}/v1/completions", json=request, timeout=300).status_code == 401
        key = {"Authorization": f"Bearer {KEY}"}
        answer = httpx.post(f"{url}/v1/completions", json=request, headers=key, timeout=300)
        assert answer.status_code == 200, answer.text
        assert answer.json()["usage"]["completion_tokens"] > 0

        # When a whole node is killed, nothing is left to stop HAProxy, which would keep the port.
        others = [process for process in started_by(cluster.nodes[1].pid, "") if process not in fronts]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in others:
                with suppress(psutil.NoSuchProcess):
                    end(process)
        wait_until(lambda: ended(fronts), "HAProxy to end", seconds=30)
