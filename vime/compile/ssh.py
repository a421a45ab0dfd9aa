"""The file for starting all nodes over ssh: cluster.sh."""

from vime.compile.folder import MANIFEST
from vime.compile.templating import fill
from vime.spec.job_file import JobFile


def ssh_files(compiled: JobFile) -> dict[str, str]:
    passed = [name for name in dict.fromkeys([*compiled.job.secrets, "VIME_DOCTOR_IGNORE"]) if name != "RAY_AUTH_TOKEN"]
    return {"cluster.sh": fill("cluster.sh", compiled, passed_variables=passed, manifest=MANIFEST)}
