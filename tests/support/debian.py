"""Programs from Debian's packages, unpacked and not installed."""

import subprocess
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def unpack(*packages):
    """The folder that they are in, and the variables that their programs need."""
    root = Path(subprocess.check_output([CHECKOUT / "tools/unpack_debian.sh", *packages], text=True).strip())
    libraries = [root / lib / sysconfig.get_config_var("MULTIARCH") for lib in ("usr/lib", "lib")]
    return root, {
        "PATH": f"{root}/usr/bin:{root}/usr/sbin:/usr/bin:/usr/sbin:/bin:/sbin",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
