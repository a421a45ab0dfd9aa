"""Calls a reward function in this process, with slime's parameters or with verl's."""

import functools
import inspect
import logging
import time
from dataclasses import replace
from typing import Any

from vime.runtime.rewards.base import Score, Scorer
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.runtime.system.hooks import Hook
from vime.runtime.system.nested import column_value, from_json_text

VERL_PARAMETERS = ("data_source", "solution_str", "ground_truth", "extra_info")
# A function is slow if it has blocked the driver for this long in all, and for this long in a mean call.
SLOW_TOTAL_SECONDS, SLOW_MEAN_SECONDS = 3.0, 0.02

log = logging.getLogger(__name__)


def verl_parameters(hook: Hook) -> list[str]:
    """Those of verl's arguments that a function takes. Empty unless it has `solution_str`."""
    try:
        parameters = hook.parameters
    except ValueError:  # compiled code may not say
        return []
    if "solution_str" not in parameters:
        return []
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = [name for name in VERL_PARAMETERS if takes_any or name in parameters]
    try:
        inspect.signature(hook.function).bind(**dict.fromkeys(names))
    except TypeError as error:
        given = ", ".join(VERL_PARAMETERS)
        raise JobError(
            f"{hook.name} cannot be called ({error}); it gets only {given}, so give the rest defaults"
        ) from None
    return names


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    row = sample.row
    return {
        "data_source": row.get("data_source", sample.source),
        "solution_str": sample.response,
        "ground_truth": column_value(row, "reward_model.ground_truth") if sample.label is None else sample.label,
        "extra_info": from_json_text(row.get("extra_info")) or {},
    }


class FunctionScorer(Scorer):
    def __init__(self, hook: Hook) -> None:
        self.hook, self.name, self.may_block = hook, hook.name, not hook.is_built_in
        self._verl_parameters = verl_parameters(hook)

    async def score(self, origin: str, args: Any, sample: Sample) -> Score:
        if not self._verl_parameters:
            return Score.of(self.name, origin, await self.hook(origin, args, sample))
        offered = _verl_arguments(sample)
        result = await self.hook(origin, **{name: offered[name] for name in self._verl_parameters})
        if isinstance(result, dict) and "score" in result:  # verl learns from this key, whatever else there is
            result = {name: value for name, value in result.items() if name != "reward"}
        return Score.of(self.name, origin, result)

    async def close(self) -> None:
        await self.hook.close()


def warning_if_slow(hook: Hook) -> Hook:
    """Wraps a plain function, to warn once if it holds up the driver."""
    num_calls, seconds, has_warned = 0, 0.0, False

    @functools.wraps(hook.function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        nonlocal num_calls, seconds, has_warned
        start = time.monotonic()
        result = hook.function(*args, **kwargs)
        num_calls, seconds = num_calls + 1, seconds + time.monotonic() - start
        if seconds > max(SLOW_TOTAL_SECONDS, SLOW_MEAN_SECONDS * num_calls) and not has_warned:
            has_warned = True
            log.warning(
                f"{hook.name} takes {seconds / num_calls:.2g} s a call, during which every other sample waits; "
                "add `processes: 8` beside `function`, to run it in worker processes"
            )
        return result

    return replace(hook, function=timed)
