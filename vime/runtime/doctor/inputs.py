"""Checks the user's functions, the data's first rows and their prompts, with the runtime's own code.

Only the head needs them, except for a policy loss, which each trainer rank imports too.
"""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from vime.runtime.algorithm.functions import POLICY_LOSS, AlgorithmFunction
from vime.runtime.doctor.base import Problem, Problems, Site, error, lint_problem, warning
from vime.runtime.doctor.model import local_folder
from vime.runtime.doctor.software import missing_runtime
from vime.runtime.models.tokenizer import (
    end_of_turn,
    load_tokenizer,
    no_embedding,
    read_chat_template,
    stop_tokens,
    tokens_without_embedding,
)
from vime.runtime.rewards.choice import leaves_for
from vime.runtime.system.errors import JobError, located
from vime.runtime.system.hooks import Hook
from vime.spec.families.limits import cut_off_thinking
from vime.spec.models import Job
from vime.spec.models.base import as_tuple
from vime.spec.models.defaults import with_values
from vime.spec.models.inputs import Rows, is_folder
from vime.spec.models.rewards import CustomReward
from vime.spec.planning.paths import imports_policy_loss

if TYPE_CHECKING:
    from vime.runtime.data.dataset import Dataset

FIRST_FILES, FIRST_ROWS = 16, 256
FIRST_PROMPTS = 32
MAX_DROPPED_SHARE = 0.1


def _reads_inputs(site: Site) -> bool:
    return site.is_head and site.job.runtime == "bundled" and not missing_runtime()


def check_hooks(site: Site) -> Problems:
    job = site.job
    if job.runtime != "bundled" or missing_runtime() or not (checks := _function_checks(site)):
        return
    sys.path[:0] = map(os.path.abspath, job.python_path)
    sys.dont_write_bytecode = True
    absent = ", ".join(located(folder) for folder in job.python_path if not os.path.exists(folder))
    for check in checks:
        try:
            check()
        except JobError as refusal:
            cause = f"python_path has {absent}, which this node lacks; " if absent else ""
            yield Problem("error", f"{cause}{refusal}")


def _function_checks(site: Site) -> list[Callable[[], object]]:
    """For each function that this node imports, a call that raises JobError if it cannot be used."""
    job = site.job
    if not site.is_head:
        keys = [POLICY_LOSS] if imports_policy_loss(site.compiled, site.node.name) else []
        return [partial(AlgorithmFunction.load, key, job.algorithm.functions[key]) for key in keys]
    return [
        partial(_require_generation, job),
        *(partial(_require_reward, reward) for reward in job.custom_rewards.values()),
        *(partial(AlgorithmFunction.load, key, path) for key, path in job.algorithm.functions.items()),
    ]


def _require_generation(job: Job) -> None:
    from vime.runtime.rollout import generate_hook

    if not (hook := generate_hook(job)).is_built_in:
        hook.require_parameters("args", "sample", "sampling_params", evaluation=False)


def _require_reward(reward: CustomReward) -> None:
    from vime.runtime.rewards.functions import verl_parameters
    from vime.runtime.rewards.service import RewardService

    if reward.url:
        RewardService(reward)
    elif reward.function and not verl_parameters(hook := Hook.load("reward function", reward.function)):
        hook.require_parameters("args", "sample")


def check_data(site: Site) -> Problems:
    if not site.is_head or site.job.runtime != "bundled":
        return
    job, tokenizer, folder = site.job, None, local_folder(site.job.model.path)
    if not folder and not is_folder(job.model.path):
        yield warning(
            f"{job.model.path} is not downloaded yet, so its shape and the prompts' lengths are not checked",
            "the job downloads it",
        )
    try:
        template = read_chat_template(job.model)
        if folder and _reads_inputs(site):
            job = with_values(job, {"model.path": str(folder)})  # a hub id would be looked up at the hub
            tokenizer = _load_tokenizer(job, template)
            yield from _check_template(job, tokenizer)
    except JobError as refusal:
        yield Problem("error", str(refusal))
    for section, rows in job.all_rows.items():
        try:
            if tokenizer is None:
                _require_columns(section, rows)
            else:
                yield from _check_rows(job, section, rows, tokenizer)
        except JobError as refusal:
            yield Problem("error", str(refusal))


def _load_tokenizer(job: Job, chat_template: str | None) -> Any:
    # transformers' tokenizers work without torch, whose import would take longer than all of the checks.
    if not sys.modules.keys() & {"torch", "transformers"} and not job.model.trust_remote_code:  # which may need it
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    return load_tokenizer(job.model.path, chat_template, job.model.trust_remote_code)


def _require_columns(section: str, rows: Rows) -> None:
    """Checks that the rows have their columns, which needs no tokenizer."""
    from vime.runtime.data.files import data_files
    from vime.runtime.data.rows import read_rows

    for path in data_files(rows.path)[:FIRST_FILES]:
        if missing_runtime() and path.lower().endswith((".parquet", ".arrow")) and os.path.exists(path):
            continue
        for row in islice(read_rows(path), FIRST_ROWS):
            row.require_text_only()
            row.column(rows.prompt_key, f"{section}.prompt_key")
            if any(isinstance(leaf, str) for leaf in leaves_for(rows.reward, row.columns, row.origin)):
                row.column(rows.label_key, f"{section}.label_key")


def _check_rows(job: Job, section: str, settings: Rows, tokenizer: Any) -> Problems:
    from vime.runtime.data.dataset import Dataset
    from vime.runtime.data.prompt_source import count_steps

    rows = Dataset(job, section, settings, tokenizer, FIRST_ROWS)
    num_read = len(rows) + rows.num_dropped
    is_whole = num_read < FIRST_ROWS
    if rows.num_dropped > MAX_DROPPED_SHARE * num_read:
        yield (error if is_whole and not rows else warning)(
            f"{section}: {rows.num_dropped} of the first {num_read} rows are longer than "
            f"data.max_prompt_tokens ({job.data.max_prompt_tokens}), and will be dropped",
            "raise that limit",
        )
    if not (job.rollout.generate or job.rollout.agent):  # those may write prompts of their own
        yield from _check_tokens(job, rows)
        yield from _check_formats(rows)
        yield from _check_thinking(job, rows) if section in job.sources else ()
    if job.rollout.tools and rows:
        yield from _check_tools(job, rows)
    if section == "data" and is_whole and rows:
        count_steps(job, len(rows))


def _check_template(job: Job, tokenizer: Any) -> Problems:
    if job.data.chat_template is False or not tokenizer.chat_template:
        return
    understood = inspect.signature(tokenizer.apply_chat_template).parameters
    for name in job.data.chat_template if isinstance(job.data.chat_template, dict) else ():
        if name not in understood and name not in str(tokenizer.chat_template):
            yield warning(f"the model's chat template never reads {name}", "remove it from data.chat_template")
    end = end_of_turn(job.data, tokenizer, stop_tokens(job.model.path, tokenizer))
    if end and end.token is None:
        yield warning(
            f"the chat template ends a reply with {end.text}, which is no token of this model, so it stops no response",
            "set model.chat_template to a template that ends a reply with {{ eos_token }}",
        )


def _check_tools(job: Job, rows: "Dataset") -> Problems:
    """Checks that the template can show the tools, and that the first prompt still leaves room for a reply."""
    from vime.runtime.rollout.agents.request import ChatRequest
    from vime.runtime.rollout.agents.template import NO_TOOLS, Template
    from vime.runtime.rollout.agents.tools import ToolLoop

    if not (template := Template(rows.chat)).parser:
        yield Problem("error", f"the job has rollout.tools, but {NO_TOOLS}")
        return
    try:
        tools = [tool.description for tool in ToolLoop(job).tools_for(rows[0]).values()]
    except JobError:  # the check of the hooks reports it
        return
    length = len(rows.chat.encode(template.opening(ChatRequest(messages=rows[0].messages, tools=tools))))
    if length + job.rollout.max_response_tokens > (limit := job.longest_context):
        yield (error if length >= limit else warning)(
            f"{rows[0].origin}: with the tools' descriptions, the prompt takes {length:,} of {limit:,} tokens",
            "raise rollout.max_context_tokens",
        )


def _check_tokens(job: Job, rows: "Dataset") -> Problems:
    """Finds a token without an embedding, which an engine refuses. If the tokenizer has any, it searches all rows."""
    from vime.runtime.data.dataset import rows_at

    if not (tokens := tokens_without_embedding(job.model.path, rows.chat.tokenizer).values()):
        return
    # The first row also shows what the template and the suffix write.
    if rows and (token := next((token for token in tokens if token in rows[0].text), None)):
        yield Problem("error", f"{rows[0].origin}: the prompt has {no_embedding(token)}")
        return
    for path in as_tuple(rows.rows.path):
        for row in rows_at(path):
            prompt = str(row.column(rows.rows.prompt_key, f"{rows.section}.prompt_key"))
            if token := next((token for token in tokens if token in prompt), None):
                yield Problem("error", f"{row.origin}: the prompt has {no_embedding(token)}")
                return


def _check_formats(rows: "Dataset") -> Problems:
    """Checks the first prompts against each built-in reward that scores them."""
    by_reward = defaultdict(list)
    for prompt in (rows[index] for index in range(min(len(rows), FIRST_PROMPTS))):
        for leaf in leaves_for(prompt.reward, prompt.row, prompt.origin):
            if isinstance(leaf, str):
                by_reward[leaf].append(prompt.text)
    for reward, prompts in by_reward.items():
        yield from _check_format(rows.section, reward, prompts)


def _check_format(section: str, reward: str, prompts: list[str]) -> Problems:
    from vime.runtime.rewards.scorers import SCORERS

    if 2 * sum(map((scorer := SCORERS[reward]).is_asked_for, prompts)) < len(prompts):
        yield warning(
            f"{section}: {reward} looks for {scorer.wants}, which the prompts do not ask for",
            f"set {section}.prompt_suffix: '{scorer.suffix}'",
        )
    if reward == "deepscaler" and _all_end_with(prompts, "</think>"):
        yield error(
            f"{section}: the chat template closes </think> in the prompt, so deepscaler would score every response 0",
            "use the reward math, or turn thinking on in data.chat_template",
        )


def _check_thinking(job: Job, rows: "Dataset") -> Problems:
    """Applies the rule on short responses to prompts that open <think>. Lint knows such models only by name."""
    thinks = _all_end_with(_first_prompts(rows), "<think>")
    if thinks and "short-thinking" not in job.lint.ignore and (found := cut_off_thinking(job)):
        yield lint_problem("warning", "rollout.max_response_tokens", found.message, found.hint, "short-thinking")


def _first_prompts(rows: "Dataset") -> list[str]:
    return [rows[index].text for index in range(min(len(rows), FIRST_PROMPTS))]


def _all_end_with(prompts: list[str], tag: str) -> bool:
    return bool(prompts) and all(text.rstrip().endswith(tag) for text in prompts)
