"""A real Docker engine on a make-believe Ascend host: namespaces of its own, with no route out. It needs root."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.support.debian import CHECKOUT, unpack
from tests.support.jobs import kill_all, pids_whose, wait_for

IMAGE = "vime-test:1"
USER = 4321
# The image is empty, and borrows this machine's programs.
BORROWED = sorted(
    {
        f"{path}:ro"
        for path in ("/usr/bin", "/usr/lib", "/usr/lib64", sys.base_prefix, sys.prefix, CHECKOUT)
        if os.path.exists(path)
    }
)

# The driver's files and devices are made on top of this machine's, where only the namespace sees them.
_HOST = r"""
set -e
ip link set lo up
ip address add 10.77.0.2/32 dev lo
mkdir private && mount -t tmpfs none private && cd private
for folder in /etc /usr/local; do
    mkdir -p ".$folder/upper" ".$folder/work"
    mount -t overlay none -o "lowerdir=$folder,upperdir=$PWD$folder/upper,workdir=$PWD$folder/work" "$folder"
done
mkdir -p /usr/local/Ascend/driver /usr/local/dcmi /usr/local/sbin
touch /etc/ascend_install.info /etc/hccn.conf
install /bin/true /usr/local/sbin/npu-smi
mkdir dev && mount -t tmpfs none dev && mkdir dev/pts dev/shm
cp -a /dev/null /dev/zero /dev/random /dev/urandom /dev/tty dev/
ln -s /proc/self/fd dev/fd && ln -s pts/ptmx dev/ptmx && mount --bind /dev/pts dev/pts
for name in davinci0 davinci1 davinci2 davinci3 davinci4 davinci_manager devmm_svm hisi_hdc; do
    mknod "dev/$name" c 1 3
done
mount --move dev /dev
mount -t tmpfs none /run
cd ..
echo {} >daemon.json
exec dockerd --host "unix://$PWD/socket" --group "$1" --config-file daemon.json --data-root "$PWD/data" \
    --exec-root "$PWD/exec" --pidfile "$PWD/pid" --iptables=false --bridge=none --ip-forward=false
"""


class Engine:
    """Use it in a `with` block."""

    def __init__(self):
        root, env = unpack("docker.io", "containerd", "runc", "tini")
        # Short, for the sockets, and open to the user who launches the jobs.
        self.folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp"))
        self.folder.chmod(0o755)
        (self.folder / "bin").mkdir()
        shutil.copy(root / "usr/bin/docker", self.folder / "bin")
        self.env = {
            "PATH": f"{self.folder}/bin:/usr/bin:/bin",
            "DOCKER_HOST": f"unix://{self.folder}/socket",
            "HOME": str(self.folder),
        }
        with open(self.folder / "log", "w") as log:
            command = ["unshare", "--net", "--mount", "sh", "-c", _HOST, "sh", str(USER)]
            self.daemon = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)

    def __enter__(self):
        try:
            wait_for(self._is_up, "the Docker engine", deadline=120)
            self._make_image()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.daemon.poll() is None:
            namespace = os.readlink(f"/proc/{self.daemon.pid}/ns/net")
            self.daemon.terminate()
            self.daemon.wait(240)
            assert namespace != os.readlink("/proc/self/ns/net")
            kill_all(pids_whose("ns/net", namespace))
        shutil.rmtree(self.folder)

    def _is_up(self):
        log = (self.folder / "log").read_text()
        assert self.daemon.poll() is None, log
        return "API listen on" in log

    def _make_image(self):
        with tarfile.open(self.folder / "image.tar", "w") as archive:
            for name in ("bin", "lib", "lib64", "tmp"):
                entry = tarfile.TarInfo(name)
                entry.mode, entry.linkname = 0o1777, f"usr/{name}"
                entry.type = tarfile.DIRTYPE if name == "tmp" else tarfile.SYMTYPE
                archive.addfile(entry)
        path = f"ENV PATH=/stand-ins:{sysconfig.get_path('scripts')}:/usr/bin USER=root"
        self.docker("import", "--change", path, self.folder / "image.tar", IMAGE)

    def docker(self, *words):
        return subprocess.check_output(["docker", *words], env=self.env, text=True)

    def containers(self):
        return self.docker("ps", "--all", "--quiet").split()

    def inspect(self):
        [container] = json.loads(self.docker("inspect", *self.containers()))
        return container

    def remove_containers(self):
        if containers := self.containers():
            subprocess.run(["docker", "rm", "--force", *containers], env=self.env, capture_output=True)
            wait_for(lambda: not self.containers(), "the containers to go")

    def as_user(self, folder):
        """Words that run the command after them on the engine's host, as someone who is not root."""
        enter = ["nsenter", "--target", str(self.daemon.pid), "--net", "--mount", f"--wdns={folder}"]
        return [*enter, "setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
