"""The Dockerfile, built and started by buildah on a Debian tree, so no image registry is needed."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import trustme

import casi
from harness.programs import ROOT, attempt, output
from harness.servers import CasiServer, free_port

DEBIAN_TREE = ROOT / ".tools/debian"

BOTH = casi.Action("both", keys=["d1", "d2"], rank_scores=[9, 7], values=[2, 6])
SECOND = casi.Action("second", keys=["d2"], rank_scores=[7], values=[6])
GROUP = casi.Group([casi.Rollout([BOTH, SECOND], advantage=0)])


class Image:
    def __init__(self, folder):
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={folder / 'root'}"]
        self.buildah.append(f"--runroot={folder / 'run'}")
        base = output(*self.buildah, "from", "scratch").strip()
        output(*self.buildah, "add", base, DEBIAN_TREE, "/")
        output(*self.buildah, "commit", "--rm", base, "base")
        output(
            *self.buildah,
            "bud",
            "--isolation=chroot",
            "--pull-never",
            "--format=docker",  # the OCI format has no health check
            "--build-arg=BASE=localhost/base",
            "--volume=/etc/ssl/certs:/etc/ssl/certs:ro",  # pip trusts what this machine trusts
            "--tag=casi",
            ROOT,
        )
        inspected = json.loads(output(*self.buildah, "inspect", "--type=image", "casi"))
        self.config = inspected["Docker"]["config"]
        self.container = output(*self.buildah, "from", "--pull-never", "casi").strip()

    def command(self, arguments, *flags):
        return [*self.buildah, "run", "--isolation=chroot", *flags, self.container, *arguments]


class Container(CasiServer):
    """The image's entry point. It shares this machine's network, so it is kept to loopback."""

    def __init__(self, image, *flags, **variables):
        super().__init__()
        self.image = image
        variables |= {"CASI_HOST": "127.0.0.1", "CASI_METRICS_HOST": "127.0.0.1"}
        variables |= {"CASI_PORT": 0, "CASI_METRICS_PORT": 0, "CASI_HEALTH_PORT": free_port()}
        self.flags = [*flags, *(f"--env={name}={value}" for name, value in variables.items())]

    def spawn(self, **streams):
        command = self.image.command(self.image.config["Entrypoint"], *self.flags)
        return subprocess.Popen(command, **streams)

    def server_process(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return next(each for each in family if each.cmdline()[0].startswith("/opt/casi/bin/"))

    def stop(self, signal_number=signal.SIGTERM):
        if self.process.poll() is None:
            self.server_process().send_signal(signal_number)
        return self.process.wait(60)

    def is_healthy(self):
        kind, *check = self.image.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return attempt(*self.image.command(check, *self.flags)).returncode == 0


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    assert os.geteuid() == 0, "buildah's chroot isolation needs root"
    image = Image(tmp_path_factory.mktemp("buildah"))
    yield image
    output(*image.buildah, "rm", "--all")
    output(*image.buildah, "rmi", "--all")


def test_it_serves_as_a_plain_user_behind_tls_and_a_token(image, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    with Container(
        image,
        f"--volume={tmp_path / 'server.pem'}:/server.pem:ro",
        CASI_TLS_CERT="/server.pem",
        CASI_TLS_KEY="/server.pem",
        CASI_TOKEN="only-for-this-test",
    ) as server:
        assert set(server.server_process().uids()) == {10001}
        assert server.is_healthy()
        ca = tmp_path / "ca.pem"
        with casi.Client(server.address, token="only-for-this-test", tls_ca=ca) as client:
            result = client.assign(GROUP)
        assert list(result.rollouts[0].credits) == [5, 3]
        assert server.metric("casi_groups_total", status="ok") == 1
        assert server.stop() == 0, server.log
        assert not server.is_healthy()


def test_it_hosts_a_plug_in(image):
    volume = f"--volume={Path(__file__).with_name('auction.py')}:/app/auction.py:ro"
    with (
        Container(image, volume, CASI_EVALUATOR="/app/auction.py:Auction") as server,
        casi.Client(server.address) as client,
    ):
        result = client.assign(GROUP)
    assert result.evaluator.startswith("Auction@1")
    assert list(result.rollouts[0].credits) == [5, 3]


def test_it_refuses_to_start_open_to_the_network(image):
    # With no network, in case it does start.
    done = attempt("unshare", "--net", *image.command(image.config["Entrypoint"]))
    assert done.returncode != 0
    assert "--insecure" in done.stderr


def test_it_holds_no_source_tree_and_cannot_change_its_own_code(image):
    assert attempt(*image.command(["test", "-d", "/opt/casi"])).returncode == 0
    assert attempt(*image.command(["test", "-e", "/source"])).returncode == 1
    assert output(*image.command(["find", "/opt/casi", "-writable"])) == ""
