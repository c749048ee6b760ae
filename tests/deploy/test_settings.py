"""The deployment files agree with the server and with each other."""

import re
from pathlib import Path

import yaml

from casi_server.metrics import LAST_SCRAPE_SECONDS
from casi_server.settings import read_settings
from harness.programs import DEPLOY, ROOT, output

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_every_variable_is_one_that_the_server_reads():
    # The server ignores a misspelt one.
    known = {f"CASI_{name.upper()}" for name in type(read_settings([])).model_fields}
    known.add("CASI_TOKEN_FILE")  # a client's
    files = [*DEPLOY.rglob("*.yaml"), ROOT / "docs/operations.md", ROOT / "docs/guides/operate.md"]
    text = DOCKERFILE + "".join(path.read_text() for path in files)
    assert set(re.findall(r"CASI_[A-Z_]+", text)) - known == set()


def test_the_probes_ask_the_health_port_and_shutdown_outlasts_the_grace():
    built = yaml.safe_load_all(output("kustomize", "build", DEPLOY / "server"))
    manifests = {manifest["kind"]: manifest for manifest in built}
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    (server,) = pod["containers"]
    probed = {
        server[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")
    }
    assert probed == {int(re.search(r"CASI_HEALTH_PORT=(\d+)", DOCKERFILE)[1])}
    grace = float(manifests["ConfigMap"]["data"]["CASI_GRACE"])
    assert pod["terminationGracePeriodSeconds"] > grace + LAST_SCRAPE_SECONDS
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["casi"]
    seconds = float(compose["stop_grace_period"].removesuffix("s"))
    assert seconds > read_settings([]).grace + LAST_SCRAPE_SECONDS


def test_the_pods_have_tls_from_a_kubernetes_tls_secret(monkeypatch):
    built = yaml.safe_load_all(output("kustomize", "build", DEPLOY / "server"))
    manifests = {manifest["kind"]: manifest for manifest in built}
    for name, value in manifests["ConfigMap"]["data"].items():
        monkeypatch.setenv(name, value)
    settings = read_settings(["--host", "0.0.0.0"])
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    secrets = [volume["secret"] for volume in pod["volumes"] if "secret" in volume]
    mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    folder = Path(mounts["tls"])
    assert not settings.insecure
    assert (settings.tls_cert, settings.tls_key) == (folder / "tls.crt", folder / "tls.key")
    assert {secret["defaultMode"] for secret in secrets} == {0o440}
    assert f"USER 10001:{pod['securityContext']['fsGroup']}" in DOCKERFILE
