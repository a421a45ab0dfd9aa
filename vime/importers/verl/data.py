"""Imports verl's training and evaluation data."""

import posixpath
import re
from typing import Any

from vime.importers.options import import_top_k
from vime.importers.verl.overrides import ACTOR, ROLLOUT, Overrides
from vime.importers.verl.reward import import_reward, reward_of_eval_set


def import_data(options: Overrides) -> None:
    draft, paths = options.draft, options.files("data.train_files", "data.path")
    draft.set("data.path", paths if len(paths) > 1 else paths[0])
    draft.set("data.label_key", "reward_model.ground_truth", "where verl's files keep the answer")
    import_reward(options, paths)
    prefix = "data.apply_chat_template_kwargs."
    names = [name for name in options.unread() if name.startswith(prefix)]
    draft.set(
        "data.chat_template", {n.removeprefix(prefix): options.value(n, "data.chat_template") for n in names} or None
    )
    is_filtered = options.value("data.filter_overlong_prompts", "data.max_prompt_tokens") is True
    if options.value("data.truncation", "data.max_prompt_tokens", "error") != "error" and not is_filtered:
        draft.notes.append("verl cuts prompts that are too long. vime drops them, and says how many.")
    if options.draft.settings.get("train.samples_per_update") is None:
        options.drop("with one update a step, the order of its samples does not matter", f"{ACTOR}.shuffle")
    seeds = [name for name in options.unread() if name.endswith(".seed")]
    if seeds:
        options.drop(f"vime has one seed, and takes {seeds[0]}", " ".join(seeds))
        options.copy(seeds[0], "seed")


def import_eval(options: Overrides) -> None:
    draft, sampling = options.draft, f"{ROLLOUT}.val_kwargs"
    interval = "rollout.test_freq" if "rollout.test_freq" in options else "trainer.test_freq"
    options.drop("rollout.test_freq takes its place", "trainer.test_freq")
    every = options.value(interval, "eval.every", -1)
    if only_evaluates := options.is_on("trainer.val_only", "train.steps"):
        draft.unset("train.epochs")
        draft.set("train.steps", 0, "trainer.val_only")
    if every in (-1, 0) and not only_evaluates:
        options.drop(
            "trainer.test_freq is off, so training is not evaluated",
            "data.val_files *.val_kwargs.* trainer.val_before_train",
        )
        return
    sets: dict[str, Any] = {}
    for path in options.files("data.val_files", "eval.data"):
        folder, stem = posixpath.split(posixpath.splitext(path)[0])
        name = posixpath.basename(folder) if stem in ("test", "val", "train") else stem
        name = name if re.fullmatch(r"\w[\w.-]*", name, re.ASCII) else "val"
        reward = reward_of_eval_set(options, path)
        sets[f"{name}-{len(sets) + 1}" if name in sets else name] = {"path": path, "reward": reward} if reward else path
    draft.set("eval.data", sets)
    draft.set("eval.every", None if only_evaluates else every)
    options.copy("trainer.val_before_train", "eval.at_start", True)
    options.copy(f"{sampling}.n", "eval.samples_per_prompt", 1)
    _eval_sampling(options, sampling)


def _eval_sampling(options: Overrides, sampling: str) -> None:
    draft = options.draft
    if options.value(f"{sampling}.do_sample", "eval.temperature", False) is False:
        draft.set("eval.temperature", 0, options.if_default(f"{sampling}.do_sample"))
        options.drop("evaluation is greedy without val_kwargs.do_sample", f"{sampling}.temperature {sampling}.top_?")
        if temperature := options.peek(f"{sampling}.temperature"):
            draft.notes.append(
                f"Evaluation is greedy, as val_kwargs.do_sample asks. verl 0.9.1 ignores that switch and samples: "
                f"for that, set eval.temperature to {temperature}."
            )
    else:
        options.copy(f"{sampling}.temperature", "eval.temperature", 0)
        options.copy(f"{sampling}.top_p", "eval.top_p", 1 if "rollout.top_p" in draft.settings else None)
        import_top_k(options, f"{sampling}.top_k", "eval.top_k", -1)
