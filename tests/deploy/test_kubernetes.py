"""The manifests, applied to a real API server and its controllers. There is no node to run pods."""

import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import trustme
import yaml

from harness.programs import CASI, DEPLOY, attempt, output
from harness.servers import Process, free_port, wait_until
from tests import manual


class Program(Process):
    def __init__(self, command, is_ready):
        super().__init__()
        self.command = command
        self.is_ready = is_ready

    def spawn(self, **streams):
        return subprocess.Popen(self.command, cwd=self.folder, **streams)


def write_kubeconfig(folder, port):
    authority, token = trustme.CA(key_type=trustme.KeyType.RSA), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """The kubectl command for a control plane on loopback, with the manifests applied."""
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    config, key = write_kubeconfig(folder, port), folder / "server.pem"
    kubectl = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={folder}", "--namespace=casi"]
    etcd_url = f"http://127.0.0.1:{free_port()}"
    etcd = [
        "etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={key}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    controllers = [
        "kube-controller-manager",
        f"--kubeconfig={config}",
        "--secure-port=0",
        "--leader-elect=false",
        "--horizontal-pod-autoscaler-sync-period=1s",
        "--controllers=serviceaccount,deployment,replicaset,statefulset,disruption,"
        "horizontalpodautoscaling",
    ]

    def answers():
        return attempt(*kubectl, "get", "--raw=/readyz").returncode == 0

    with ExitStack() as running:
        running.enter_context(Program(etcd, lambda: True))
        running.enter_context(Program(api_server, answers))
        running.enter_context(Program(controllers, lambda: True))
        # A breach of the restricted pod security standard is a warning here.
        output(*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "-k", DEPLOY)
        yield kubectl


def get(kubectl, *what):
    return json.loads(output(*kubectl, "get", *what, "--output=json"))


def pods_behind(kubectl, service):
    selector = get(kubectl, "service", service)["spec"]["selector"]
    labels = ",".join(f"{name}={value}" for name, value in selector.items())
    return get(kubectl, "pods", f"--selector={labels}")["items"]


def test_the_autoscaler_makes_two_replicas_behind_a_headless_service(kubectl):
    wait_until(lambda: len(pods_behind(kubectl, "casi")) == 2, 90)
    assert get(kubectl, "service", "casi")["spec"]["clusterIP"] == "None"


def test_the_disruption_budget_covers_the_replicas_alone(kubectl):
    wait_until(lambda: get(kubectl, "pdb", "casi")["status"]["expectedPods"] == 2, 90)
    assert get(kubectl, "pdb", "casi")["status"]["desiredHealthy"] == 1


@pytest.mark.parametrize("service", ["redis", "prometheus"])
def test_each_other_service_selects_its_own_pod(kubectl, service):
    pods = wait_until(lambda: pods_behind(kubectl, service), 90)
    assert [pod["metadata"]["name"] for pod in pods] == [f"{service}-0"]


def test_the_guide_makes_every_secret_that_a_pod_names(kubectl, tmp_path):
    commands = manual.example("guides/operate.md", "teams.json", "sh")
    commands += manual.example("guides/operate.md", "kubectl", "sh").removeprefix(
        "kubectl apply -k ."
    )
    commands = commands.replace("kubectl -n casi", " ".join(kubectl))
    output("bash", "-ec", f"PATH={CASI.parent}:$PATH\n{commands}", cwd=tmp_path)
    made = {each["metadata"]["name"]: each["data"] for each in get(kubectl, "secrets")["items"]}
    pod = get(kubectl, "deployment", "casi")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    folders = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    files = {
        f"{folders[volume['name']]}/{name}"
        for volume in pod["volumes"]
        if "secret" in volume
        for name in made[volume["secret"]["secretName"]]
    }
    flags = get(kubectl, "configmap", container["envFrom"][0]["configMapRef"]["name"])["data"]
    assert files == {flags[name] for name in ("CASI_TEAMS", "CASI_TLS_CERT", "CASI_TLS_KEY")}
    for variable in container["env"]:
        if (source := variable.get("valueFrom")) and variable["name"] != "CASI_TOKEN":
            assert source["secretKeyRef"]["key"] in made[source["secretKeyRef"]["name"]]


def test_prometheus_finds_the_replicas_until_they_have_stopped(kubectl):
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    (name,) = job["dns_sd_configs"][0]["names"]
    service = get(kubectl, "service", name)["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert service["selector"] == get(kubectl, "service", "casi")["spec"]["selector"]


def test_every_config_map_that_a_pod_names_exists(kubectl):
    named = set()
    for workload in get(kubectl, "deployments,statefulsets")["items"]:
        pod = workload["spec"]["template"]["spec"]
        named |= {item["configMap"]["name"] for item in pod["volumes"] if "configMap" in item}
        named |= {item["configMapRef"]["name"] for item in pod["containers"][0].get("envFrom", [])}
    assert named == {item["metadata"]["name"] for item in get(kubectl, "configmaps")["items"]}


def test_the_cluster_gets_the_same_files_as_compose():
    files = {}
    for manifest in yaml.safe_load_all(output("kustomize", "build", DEPLOY)):
        files |= manifest.get("data", {})
    for path in ("prometheus/rules.yml", "grafana/casi.json", "redis/redis.conf"):
        assert files[(DEPLOY / path).name] == (DEPLOY / path).read_text()


def test_the_pod_monitor_finds_the_metrics_port(kubectl):
    monitor = yaml.safe_load(output("kustomize", "build", DEPLOY / "prometheus-operator"))["spec"]
    pod = get(kubectl, "deployment", "casi")["spec"]["template"]
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert pod["metadata"]["labels"][monitor["jobLabel"]] == "casi"
    assert ports[monitor["podMetricsEndpoints"][0]["port"]] == 9464
