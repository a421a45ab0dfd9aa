"""An Ascend job whose device ids are not torch's indices."""

from tests.support.specs import make_job_file


def ascend_job(placement="decoupled", changes=None):
    """Two engines of two devices each. Colocated, the trainer has two more devices than they do."""
    keys = {
        "cluster": {"hardware": "a3", "devices": [8, 9, 10, 11, 12, 13]},
        "placement": placement,
        "rollout.devices": 4,
        "rollout.devices_per_engine": 2,
        "train.devices": 6 if placement == "colocated" else 2,
    }
    return make_job_file(keys | (changes or {}))
