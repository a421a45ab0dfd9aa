"""Hints are followed as a user would: each change that one names is made, and the spec is linted again."""

import re
from functools import reduce
from itertools import product

import pytest
import yaml

from tests.spec import test_algorithm, test_engine_args, test_rules
from tests.support.lint import DENSE, MOE, findings_for, report_for
from tests.support.specs import with_keys
from vime.spec.loading import other_names
from vime.spec.loading.tree import dotted
from vime.spec.loading.validation import all_keys, choices_at
from vime.spec.planning.suggest import suggest

KEYS = set(map(dotted, all_keys()))
KEY, VALUE = r"[a-z_]+(?:\.[a-z_]+)*", r"[\w.-]*\w"
UNCHUNKED = {"rollout.engine_args": {"enable_chunked_prefill": False, "max_num_batched_tokens": 8}}

# Where the key that a hint would advise is at its limit already.
EDGES = [
    (DENSE, {"cluster.devices_per_node": 1, "train.parallel": {}, "rollout": {}}),
    (DENSE, {"train.devices": 8, "rollout.devices": 4}),
    (DENSE, {"train.devices": 12}),
    (DENSE, {"cluster.ports.base": 32000}),
    (DENSE, {"cluster.slurm.nodes": 1, "env.HCCL_IF_IP": "192.0.2.1"}),
    (DENSE, {"env.ASCEND_RT_VISIBLE_DEVICE": "0", "env.NCCL_SOCKET_IFNAME": "eth0"}),
    (DENSE, UNCHUNKED | {"rollout.engine_args.max_num_seqs": 9000}),
    (DENSE, UNCHUNKED | {"eval": {"data": {"a": "/a.jsonl"}, "max_response_tokens": 8000}}),
]


def changes_named_in(found):
    """Each alternative of a hint, as dotted keys with their values. None removes a key."""
    for key, values in re.findall(rf"with ({KEY}) = ([\d, or]*\d)", found.hint):
        yield from ({key: int(value)} for value in re.findall(r"\d+", values))
    for option in re.split(r",? or (?=[a-z]+ )|; ", found.hint):
        changes = {}
        for key, value in re.findall(rf"(?:set|raise|keep|and) ({KEY})(?::| to| at or below) ({VALUE})", option):
            changes[found.key if key == "it" else key] = yaml.safe_load(value)
        for keys in re.findall(rf"remove ({KEY})(?: and ({KEY})$)?", option):
            changes |= {found.key if key == "it" else key: None for key in keys if key}
        if "take it out" in option:  # of a URL
            changes[found.key] = "http://scorer.example/"
        changes = {key: value for key, value in changes.items() if key in KEYS or key == found.key}
        if changes and not re.search(r"at most|at least", option):
            yield changes


def applied(spec, changes):
    spec = with_keys(spec, {})
    for key, value in changes.items():
        *sections, last = key.split(".")
        parent = reduce(
            lambda at, part: at[int(part)] if isinstance(at, list) else at.setdefault(part, {}), sections, spec
        )
        if isinstance(parent, list):
            del parent[int(last)]
        else:
            parent[last] = value
    return spec


def follow(base, changes):
    """How many changes were tried. Each must end the finding that names it."""
    spec, count = with_keys(base, changes), 0
    for found in findings_for(base=spec):
        for change in changes_named_in(found):
            left = [(each.rule, each.key) for each in findings_for(base=applied(spec, change))]
            assert (found.rule, found.key) not in left, (found.hint, change)
            count += 1
    return count


def test_every_change_that_a_hint_names_ends_its_finding():
    cases = [*test_rules.FAULTY, *test_engine_args.FAULTY, *EDGES]
    cases += [(DENSE, changes) for changes, _ in test_algorithm.FAULTY]
    assert sum(follow(base, changes) for base, changes, *_ in cases) > 100


@pytest.mark.parametrize("model", ["Qwen3-32B", "Qwen3-30B-A3B", "Qwen3-235B-A22B"])
def test_an_engine_that_does_not_fit_is_advised_only_what_makes_it_fit(model):
    followed = 0
    for hardware, width, eager in product(("a2", "a2-32g", "a3"), (1, 4, 8), (True, False)):
        changes = {"model.path": f"/models/{model}", "cluster.hardware": hardware, "rollout.eager": eager}
        changes |= {"rollout.devices_per_engine": width, "rollout.memory_fraction": 0.3}
        spec = with_keys(MOE, changes | {"train.parallel": {"tensor": 4}})
        for found in (found for found in findings_for(base=spec) if found.rule == "engine-memory"):
            options = list(changes_named_in(found))
            assert options or "raise" not in found.hint
            for change in options:
                left = {each.rule for each in findings_for(base=applied(spec, change))}
                assert not left & {"engine-memory", "engine-heads", "engine-placement", "graph-memory"}, found.hint
                followed += 1
    assert followed


def test_an_engine_that_the_whole_cluster_cannot_hold_is_not_told_to_grow():
    changes = {"model.path": "/models/Qwen3-235B-A22B", "rollout.devices_per_engine": 8, "cluster.hardware": "a2-32g"}
    (found,) = [each for each in findings_for(changes, MOE) if each.rule == "engine-memory"]
    assert "devices_per_engine" not in found.hint and "--suggest" not in found.hint and "add nodes" in found.hint


def test_an_engine_that_needs_more_devices_is_sent_to_a_plan_that_has_them():
    changes = {"model.path": "/models/Qwen3-32B", "train.offload.optimizer": True, "train.devices": 7}
    report = report_for(changes | {"train.parallel": {}, "rollout.devices": 1, "rollout.devices_per_engine": 1})
    (found,) = [each for each in report.findings if each.rule == "engine-memory"]
    assert found.hint.startswith("`vime plan --suggest`") and suggest(report.specs[0])


@pytest.mark.parametrize(("model", "advice"), [("Qwen3-4B", ", or remove train.offload.optimizer"), ("Qwen3-32B", "")])
def test_an_offload_is_advised_away_only_if_the_devices_have_room(model, advice):
    changes = {"model.path": f"/models/{model}", "train.offload.optimizer": True, "cluster.host_memory": "48GiB"}
    (found,) = findings_for(changes | {"rollout.memory_fraction": 0.85})
    assert found.hint == f"spread the trainer over more nodes{advice}"


OTHER_NAMES = [
    ("rollout.rollout_top_k", 50, "rollout.top_k"),
    ("rollout.min_p", 0.1, "vime has no min-p"),
    ("eval.top-k", 50, "did you mean eval.top_k?"),
    ("rollout.engine_args.top_k", 50, "set rollout.top_k"),
    ("rollout.stop_strings", ["</answer>"], "is rollout.stop."),
    ("rollout.stop_token_ids", [2], "vime has no key for stop tokens"),
    ("rollout.max_assistant_turns", 8, "max_turns"),
    ("train.lora_rank", 8, "is train.lora.rank."),
    ("train.lora_dropout", 0.1, "vime has no dropout in adapters"),
    ("algorithm.clip_ratio_c", 3, "is algorithm.dual_clip."),
    ("algorithm.epsilon_high", 0.28, "is algorithm.clip_high."),
    ("algorithm.norm_adv_by_std_in_grpo", False, "is algorithm.advantage."),
    ("algorithm.loss_type", "sapo", "is algorithm.policy_loss."),
    ("algorithm.policy_loss.loss_mode", "gspo", "is algorithm.policy_loss."),
    ("algorithm.tau_neg", 1.1, "did you mean algorithm.sapo.tau_neg?"),
    ("algorithm.use_tis", True, "is algorithm.correction."),
    ("algorithm.correction.rollout_is_threshold", 2, "is algorithm.correction.high."),
    ("algorithm.filter_groups", {"enable": True}, "is algorithm.dynamic_sampling."),
    ("algorithm.dynamic_sampling.max_num_gen_batches", 5, "is algorithm.dynamic_sampling.max_rounds."),
    ("algorithm.dynamic_sampling.enable", True, "true turns the section on"),
    ("algorithm.overlong.len", 512, "is algorithm.overlong.buffer_tokens."),
    ("algorithm.mask_truncated_completions", True, "is algorithm.overlong.mask."),
    ("algorithm.advantage", "rloo", "did you mean leave_one_out?"),
    ("algorithm.advantage", "gae", "vime has no gae"),
    ("algorithm.policy_loss", "vanilla", "did you mean ppo?"),
    ("algorithm.loss_average", "seq-mean-token-sum-norm", "did you mean constant?"),
    ("algorithm.correction.mode", "icepop", "did you mean mask?"),
    ("algorithm.name", "drgrpo", "did you mean dr_grpo?"),
    ("train.optimizer.name", "sgd", "vime has no optimizer but AdamW"),
    ("algorithm.name", "gmpo", "vime has no gmpo"),
    ("model.dtype", "float16", "vime has no float16"),
    ("cluster.hardware", "a5", "vime has no a5"),
    ("model.dtype", "bf16", "did you mean bfloat16?"),
    ("checkpoint.path", "/runs", "is output_root"),
    ("model.name", "Qwen3-4B", "is model.path"),
    ("rollout.n", 8, "is rollout.samples_per_prompt"),
    ("rollout.tensor_parallel_size", 2, "is rollout.devices_per_engine"),
    ("train.parallel.tensor_parallel_size", 2, "is train.parallel.tensor"),
    ("rollout.rollout_batch_size", 8, "is rollout.prompts_per_step"),
    ("data.max_response_length", 8, "is rollout.max_response_tokens"),
    ("tracking.wandb.key", "x", "list WANDB_API_KEY under `secrets`"),
    ("rollout.engine_args.max_new_tokens", 9, "set rollout.max_response_tokens"),
    ("rollout.engine_args.weight_nz_mode", 0, "additional_config: {weight_nz_mode: ...}"),
    ("rollout.engine_args.tensor_paralel_size", 2, "set rollout.devices_per_engine"),
    ("rollout.top_pp", 0.9, "did you mean rollout.top_p?"),
    ("rollout.learning-rate", 0.1, "is train.optimizer.lr"),
]


@pytest.mark.parametrize(("key", "value", "hint"), OTHER_NAMES)
def test_another_frameworks_name_is_told_its_key_or_that_vime_lacks_it(key, value, hint):
    (found,) = findings_for({"eval.data.a": "/a.jsonl", key: value})
    assert hint in found.hint


def test_the_other_names_lead_to_keys_and_are_not_keys_themselves():
    assert other_names._KEYS.keys() <= KEYS
    for name, choices in other_names._CHOICES.items():
        valid = {choice for path in all_keys() if path[-1] == name for choice in choices_at(path)}
        assert set(filter(None, choices.values())) <= valid and valid.isdisjoint(choices)
    # This fails when a missing feature is built: remove its row then.
    assert [key for key in KEYS if other_names.missing_feature(key)] == []
