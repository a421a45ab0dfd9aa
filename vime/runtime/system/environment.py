"""The environment variables and file names that a supervisor shares with the job's processes."""

import os
from collections.abc import Iterable, Mapping

# Set by launch.sh, and inherited by every process of the node.
NODE_ADDRESS_VARIABLE = "VIME_NODE_ADDRESS"
HEAD_ADDRESS_VARIABLE = "VIME_HEAD_ADDRESS"
# Set under a platform that shows a node more devices than it has given it.
GIVEN_DEVICES_VARIABLE = "VIME_GIVEN_DEVICES"
# Set by the supervisor.
SCRATCH_VARIABLE = "VIME_SCRATCH"  # a private folder on this node, emptied at each restart
USER_HOME_VARIABLE = "VIME_USER_HOME"
# Names a device's module whose `prepare()` adds what vLLM lacks there, such as weight-transfer backends.
DEVICE_MODULE_VARIABLE = "VIME_VLLM_DEVICE_MODULE"
# Set for an engine with several nodes or data-parallel ranks: a name for its rendezvous stores.
ENGINE_STORES_VARIABLE = "VIME_VLLM_STORES"

# In the scratch folder.
PROGRESS_FILE = "progress"
STOP_FILE = "stop"  # asks the driver to save and stop. A signal would not do: hooks set handlers, and fork

JOB_FILE = "job.json"
RUNTIME_ENV_FILE = "runtime-env.json"
START_FILE = "start.json"  # the manifest that the driver starts from, written by `prepare`
TRAIN_FILE = "train.sh"  # with `runtime: upstream`


def own_address() -> str:
    return os.environ.get(NODE_ADDRESS_VARIABLE, "127.0.0.1")


def head_address() -> str:
    return os.environ.get(HEAD_ADDRESS_VARIABLE, "127.0.0.1")


def visible_id(device: int) -> int:
    """The id that a device of the job's layout has on this node."""
    given = os.environ.get(GIVEN_DEVICES_VARIABLE)
    return int(given.split(",")[device]) if given else device


def proxy_exemptions(env: Mapping[str, str], hosts: Iterable[str | None]) -> dict[str, str]:
    """Returns `no_proxy` in both spellings, with `hosts` added to those that `env` exempts from a proxy."""
    exempt = (env.get("no_proxy") or env.get("NO_PROXY") or "").strip()
    if exempt != "*":  # Python and curl read it as every host only if it stands alone
        exempt = ",".join(dict.fromkeys(filter(None, [*exempt.split(","), *hosts])))
    return {"no_proxy": exempt, "NO_PROXY": exempt}
