"""A real sshd on each of the hosts, and a client on their switch. It needs root."""

import subprocess

from tests.support.debian import unpack
from tests.support.hosts import ADDRESSES
from tests.support.jobs import wait_for

NAMES = {name: f"host-{name}" for name in ADDRESSES}

# Each host has its own accounts, names and home. `hidden` is a folder that it does not share.
_HOST = """
set -e
mount -t tmpfs none /run && mkdir /run/sshd
for file in passwd shadow hosts; do mount --bind "$file" "/etc/$file"; done
[ -z "$2" ] || mount -t tmpfs none "$2"
exec "$1" -D -e -f sshd_config
"""


class Ssh:
    """The servers end with `hosts`."""

    def __init__(self, hosts, folder, profile, hidden):
        self.root, self.env = unpack("openssh-server", "openssh-client")
        self.hosts, self.folder = hosts, folder
        folder.mkdir()
        for key in ("host", "user"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(command, env=self.env, check=True)
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        aliases = "".join(f"Host {NAMES[name]}\nHostName {address}\n" for name, address in ADDRESSES.items())
        (folder / "config").write_text(f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n{aliases}")
        hosts.run("switch", "ip address add 10.77.0.254/24 dev bridge")
        for name in ADDRESSES:
            self._serve(name, profile, hidden.get(name, ""))
        self.command = f"{self.root}/usr/bin/ssh -F {folder}/config"

    def _serve(self, name, profile, hidden):
        (home := self.folder / name).mkdir()
        # As on Debian, a host's own name is a loopback address there.
        names = {"127.0.0.1": "localhost"} | {"127.0.1.1" if n == name else ADDRESSES[n]: NAMES[n] for n in NAMES}
        for file, text in {
            ".profile": profile,
            "keys": (self.folder / "user.pub").read_text(),
            "passwd": f"root:x:0:0::{home}:/bin/bash\nsshd:*:990:990::/run/sshd:/bin/false\n",
            "shadow": "root:*:::::::\n",
            "hosts": "".join(f"{address} {host}\n" for address, host in names.items()),
            "sshd_config": f"HostKey {self.folder}/host\nAuthorizedKeysFile keys\nStrictModes no\nPidFile none\n",
        }.items():
            (home / file).write_text(text)
        enter = ["nsenter", "--target", str(self.hosts.holders[name].pid), "--net", "unshare", "--mount"]
        with open(home / "log", "w") as log:
            command = [*enter, "sh", "-c", _HOST, "sh", self.root / "usr/sbin/sshd", hidden]
            server = subprocess.Popen(command, cwd=home, env=self.env, stderr=log)
        wait_for(lambda: server.poll() is not None or "listening" in (home / "log").read_text(), "sshd")
        assert server.poll() is None, (home / "log").read_text()

    def refuse_logins(self, name):
        (self.folder / name / "keys").write_text("")
