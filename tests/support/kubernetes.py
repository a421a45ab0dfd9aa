"""A real Kubernetes of one node, with no route out. Each pod has an address of its own. It needs root."""

import hashlib
import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.support.debian import CHECKOUT, unpack
from tests.support.jobs import wait_for

PROGRAMS = CHECKOUT / ".venv-kubernetes/bin"
IMAGE = "localhost/vime-test:1"
# The image is nearly empty, and borrows this machine's programs.
BORROWED = {
    str(path): {"host_path": str(path), "read_only": True} for path in ("/usr", sys.base_prefix, sys.prefix, CHECKOUT)
}

_CONTAINERD = """
version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{debian}/usr/lib/cni", conf_dir = "{folder}/network"}}
"""
_NETWORK = {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", "subnet": "10.78.0.0/24"}}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "volumePluginDir": "/run/volume-plugins",
    "resolvConf": "",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


def _tar(files, links=None, folders=()):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in [*folders, *(links or {}), *files]:
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o1777, len(files.get(name, b""))
            if name not in files:
                entry.type, entry.linkname = (
                    (tarfile.DIRTYPE, "") if name in folders else (tarfile.SYMTYPE, links[name])
                )
            archive.addfile(entry, io.BytesIO(files.get(name, b"")))
    return buffer.getvalue()


def _image(busybox):
    """Its own command only waits, so that it also serves as a pod's sandbox."""
    layer = _tar({"busybox": busybox}, {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}, ["tmp"])
    env = [f"PATH={sysconfig.get_path('scripts')}:/usr/bin", "USER=root"]
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Env": env, "Cmd": ["/busybox", "sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    texts = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    return _tar(texts | {"layer.tar": layer})


class Kubernetes:
    """Use it in a `with` block."""

    def __init__(self):
        assert PROGRAMS.exists(), "`make test-slow` installs Kubernetes"
        debian, env = unpack("containerd", "runc", "containernetworking-plugins", "busybox-static")
        self.folder = Path(tempfile.mkdtemp(prefix="kubernetes-"))
        own = {"PATH": f"{PROGRAMS}:{env['PATH']}", "KUBECONFIG": f"{self.folder}/config", "HOME": str(self.folder)}
        self.env = env | own
        self._write_settings(debian)
        with open(self.folder / "log", "w") as log:
            namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
            command = [*namespaces, Path(__file__).with_suffix(".sh")]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)

    def __enter__(self):
        def is_ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return (self.folder / "ready").exists()

        try:
            wait_for(is_ready, f"Kubernetes, whose logs are in {self.folder}", deadline=240)
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write_settings(self, debian):
        token = secrets.token_hex(16)
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self.folder}/certs/apiserver.crt"}
        client = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (self.folder / "network").mkdir()
        for name, text in {
            "config": json.dumps({"apiVersion": "v1", "kind": "Config", **client}),
            "tokens.csv": f"{token},admin,admin,system:masters\n",
            "accounts.key": subprocess.check_output(["openssl", "genrsa", "2048"], text=True),
            "containerd.toml": _CONTAINERD.format(image=IMAGE, debian=debian, folder=self.folder),
            "network/pods.conflist": json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [_NETWORK]}),
            "kubelet.json": json.dumps(_KUBELET),
        }.items():
            (self.folder / name).write_text(text)
        (self.folder / "image.tar").write_bytes(_image(next(debian.glob("**/bin/busybox")).read_bytes()))

    def kubectl(self, *words, stdin=None):
        command = ["nsenter", "--target", str(self.process.pid), "--net", "kubectl", *words]
        result = subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output", "json"))

    def clear(self):
        """Through the kubelet, so that runc removes the pods' cgroups."""
        self.kubectl("delete", "jobs,pods", "--all", "--cascade=foreground", "--timeout", "180s")
