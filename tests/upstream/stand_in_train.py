"""Stands in for upstream's train.py. It asks Ray for what that does, and saves as Megatron lays it out."""

import json
import os
import sys
import time
from pathlib import Path

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

flags = dict(zip(sys.argv, sys.argv[1:], strict=False))  # of a flag that is given twice, the last holds


@ray.remote(num_cpus=1)
class Actor:
    def describe(self):
        import hooks

        ids = ray.get_runtime_context().get_accelerator_ids()["NPU"]
        return {"env": dict(os.environ), "npus": ids, "hook": hooks.NAME}


num_devices = int(flags["--actor-num-gpus-per-node"]) + int(flags["--rollout-num-gpus"])
group = placement_group([{"NPU": 1, "CPU": 1}] * num_devices, strategy="PACK")
ray.get(group.ready())
in_group = PlacementGroupSchedulingStrategy(group, num_devices - 1)
actors = [Actor.remote(), Actor.options(scheduling_strategy=in_group, resources={"NPU": 1}).remote()]
manager, rank = ray.get([actor.describe.remote() for actor in actors])
with open("starts.jsonl", "a") as record:
    print(
        json.dumps({"arguments": sys.argv[1:], "env": dict(os.environ), "manager": manager, "rank": rank}),
        file=record,
    )

marker = "latest_checkpointed_iteration.txt"
saved = Path(flags["--load"], marker)
for rollout in range(int(saved.read_text()) + 1 if saved.exists() else 0, int(flags["--num-rollout"])):
    while Path(f"hold-after-{rollout}").exists():
        time.sleep(0.05)
    if (crash := Path(f"crash-after-{rollout}")).exists():
        crash.unlink()
        sys.exit("the stand-in's crash")
    Path(flags["--save"], f"iter_{rollout:07}").mkdir(parents=True)
    Path(flags["--save"], marker).write_text(str(rollout))
    print(f"trained rollout {rollout}")
