"""Rules on the algorithm: the loss and its clip range, the correction, dynamic sampling and the length penalty."""

from vime.spec.backends.upstream import flags_among
from vime.spec.models import Job
from vime.spec.models.algorithm import CustomFunction, Sapo, default_buffer_tokens, preset
from vime.spec.planning.layout import num_replicas, samples_per_step, updates_per_step
from vime.spec.rules.base import Problems, error, rule, warning
from vime.spec.rules.batches import identical_samples, no_learning_signal, update_size
from vime.spec.rules.placement import colocated_overlap

_LOSS, _NAME, _DUAL_CLIP = "algorithm.policy_loss", "algorithm.name", "algorithm.dual_clip"
_CLIP_LOW, _CLIP_HIGH = "algorithm.clip_low", "algorithm.clip_high"
_CORRECTION, _FILTER, _OVERLONG = "algorithm.correction", "algorithm.dynamic_sampling", "algorithm.overlong"
_UPDATE = "train.samples_per_update"

# Usual clips are about 0.2 for a token's ratio, and 0.0003 for a response's. Lint is silent between these two.
_LEAST_TOKEN_CLIP, _MOST_RESPONSE_CLIP = 0.005, 0.05
_LEAST_SEQUENCE_BAND = 0.1
# With these, train.py divides by other probabilities than those of the step's first weights.
_UPSTREAM_OLD_POLICY_FLAGS = {"--use-rollout-logprobs", "--keep-old-actor"}


@rule("error", "warning")
def unused_algorithm_setting(job: Job) -> Problems:
    """The chosen algorithm would ignore a setting.

    The losses `ppo`, `gspo` and `cispo` read the clip range. Only `ppo` and `gspo` read `dual_clip`, and only `sapo`
    reads `sapo`. Your own loss function gets none of them. `overlong` needs a penalty or a mask. A key that has the
    preset's own value is not reported. Under `grpo`, setting only `clip_low` also sets `clip_high`.

    Fails: algorithm={name: sapo, clip_high: 0.3}; train.samples_per_update=64
    Passes: algorithm={name: sapo}; train.samples_per_update=64
    """
    algorithm, defaults = job.algorithm, preset(job.algorithm.name)
    loss = (
        "a loss function" if isinstance(algorithm.policy_loss, CustomFunction) else f"the {algorithm.policy_loss} loss"
    )
    if not algorithm.has_clip_range and algorithm.clip_range != defaults.clip_range:
        keys = [_CLIP_HIGH, _CLIP_LOW] if algorithm.clip_low == defaults.clip_low else [_CLIP_LOW, _CLIP_HIGH]
        hint = f"remove {_CLIP_LOW} and {_CLIP_HIGH}, or set {_LOSS}: ppo"
        yield error(keys, f"{loss} does not read the clip range", hint)
    if algorithm.dual_clip and algorithm.policy_loss not in ("ppo", "gspo"):
        yield error(_DUAL_CLIP, f"{loss} has no dual clipping", f"remove it, or set {_LOSS}: ppo")
    if algorithm.sapo != Sapo() and algorithm.policy_loss != "sapo":
        yield error("algorithm.sapo", f"{loss} does not read algorithm.sapo", f"remove it, or set {_LOSS}: sapo")
    if (overlong := algorithm.overlong) and not overlong.penalty:
        if not overlong.mask:
            hint = f"set {_OVERLONG}: false, or set {_OVERLONG}.mask: true"
            yield error(f"{_OVERLONG}.penalty", "with no penalty and no mask, overlong does nothing", hint)
        elif overlong.buffer_tokens != default_buffer_tokens(job.rollout.max_response_tokens):
            hint = f"remove it, or set {_OVERLONG}.penalty: 0.5"
            yield warning(f"{_OVERLONG}.buffer_tokens", "buffer_tokens does nothing while the penalty is 0", hint)


@rule("warning", after=[update_size, unused_algorithm_setting])
def single_update(job: Job) -> Problems:
    """With one update a step, the chosen loss has the same gradient as GRPO's.

    GSPO, CISPO, SAPO and dual clipping change how the loss treats a probability ratio that is not 1. In a step's
    first update, every ratio is exactly 1. That also holds with `train.overlap`, since the trainer computes the
    old probabilities itself.

    Fails: algorithm.name=gspo
    Passes: algorithm.name=gspo; train.samples_per_update=64
    """
    algorithm = job.algorithm
    if updates_per_step(job) > 1 or _UPSTREAM_OLD_POLICY_FLAGS & {flag for _, flag in flags_among(job.upstream.args)}:
        return
    cause = "with one update a step the ratio is always 1"
    if algorithm.policy_loss in ("gspo", "cispo", "sapo"):
        message = f"{cause}, so the {algorithm.policy_loss} loss has the same gradient as GRPO's"
        yield warning([_LOSS, _NAME, _UPDATE], message, _more_updates(job))
    elif algorithm.dual_clip:
        yield warning(_DUAL_CLIP, f"{cause}, so dual_clip never applies", f"remove it, or {_more_updates(job)}")


def _more_updates(job: Job) -> str:
    """Returns a hint on how to get several whole updates a step."""
    samples = samples_per_step(job)
    unit = max(num_replicas(job), 1) if job.runtime == "upstream" else 1  # see upstream-batch
    if count := next((count for count in (4, 2, 3, 5) if samples % (count * unit) == 0), None):
        return f"set {_UPDATE}: {samples // count} for {count} updates a step"
    return f"set rollout.prompts_per_step: {2 * job.rollout.prompts_per_step} and {_UPDATE}: {samples}"


@rule("warning", after=[unused_algorithm_setting])
def clip_range(job: Job) -> Problems:
    """The clip range does not suit the loss.

    GSPO's ratio is a geometric mean over a response, and stays much closer to 1 than a token's ratio. A range such as
    0.2 almost never clips it. GSPO's own range, 0.0003 and 0.0004, would clip many tokens under `ppo` or `cispo`.
    CISPO's range would clip almost none under `ppo`. `algorithm.name` sets the loss and its range together, while
    `policy_loss` sets only the loss.

    Fails: algorithm.policy_loss=gspo; train.samples_per_update=64
    Passes: algorithm.name=gspo; train.samples_per_update=64
    """
    algorithm, loss = job.algorithm, job.algorithm.policy_loss
    if not algorithm.has_clip_range:
        return
    clips = {_CLIP_LOW: algorithm.clip_low, _CLIP_HIGH: algorithm.clip_high}
    if loss == "gspo":
        keys = [key for key, clip in clips.items() if clip >= _MOST_RESPONSE_CLIP]
        fault = "suits a token's ratio, and would almost never clip the response's ratio that gspo uses"
    else:
        keys = [key for key, clip in clips.items() if clip < _LEAST_TOKEN_CLIP]
        fault = f"suits gspo's ratio of a whole response, and would clip many tokens under {loss}"
    if loss == "ppo" and algorithm.clip_low >= 1 and not keys:
        keys, fault = [_CLIP_LOW], "suits cispo's weight, and would never clip a ratio from below under ppo"
    if keys:
        usual = preset("grpo" if loss == "ppo" else str(loss))
        hint = f"set {_CLIP_LOW}: {usual.clip_low:g} and {_CLIP_HIGH}: {usual.clip_high:g}"
        yield warning([*keys, _LOSS], f"a clip of {clips[keys[0]]:g} {fault}", hint)


@rule("warning", after=[unused_algorithm_setting])
def tight_dual_clip(job: Job) -> Problems:
    """`dual_clip` is not above the clip range.

    Dual clipping is meant for the few tokens with a negative advantage whose ratio has grown very large. It sets
    their gradient to 0. With a value inside the clip range, ordinary tokens lose their gradient too. The value is the
    ratio itself, not its distance from 1.

    Fails: algorithm.dual_clip=1.2; train.samples_per_update=64
    Passes: algorithm.dual_clip=3; train.samples_per_update=64
    """
    dual_clip, (_, upper) = job.algorithm.dual_clip, job.algorithm.clip_range
    if dual_clip and dual_clip <= upper:
        message = f"a dual_clip of {dual_clip:g} is not above the clip range, which ends at {upper:g}"
        yield warning(_DUAL_CLIP, message, f"set {_DUAL_CLIP}: {max(3, 2 * upper):.3g}, or remove it")


@rule("warning", after=[colocated_overlap], runtime="bundled")
def uncorrected_overlap(job: Job) -> Problems:
    """Generation runs ahead of training, and the correction is off.

    The samples then come from older weights than the trainer's, and the gradient is biased. Importance sampling
    corrects for that, and is the default with `train.overlap`. Your own loss function may do it instead.

    Fails: train.overlap=true; algorithm.correction=false
    Passes: train.overlap=true
    """
    if job.train.overlap and not job.algorithm.correction and not isinstance(job.algorithm.policy_loss, CustomFunction):
        message = "with train.overlap the samples come from older weights, and nothing corrects for that"
        yield warning(_CORRECTION, message, f"set {_CORRECTION}: true, or set train.overlap: false")


@rule("error", "warning")
def correction_limits(job: Job) -> Problems:
    """The limits of `algorithm.correction` are too close to 1.

    Rounding errors alone put the importance weights on both sides of 1. With both limits at 1, `truncate` makes every
    weight 1, and `mask` makes nearly every weight 0. A mask with one limit at 1 drops about half of them. At the
    `sequence` level a weight is a product over the whole response, so a narrow mask drops most long responses.

    Fails: algorithm.correction={mode: mask, low: 1, high: 1}
    Passes: algorithm.correction={mode: mask, low: 0.5, high: 5}
    """
    if not (correction := job.algorithm.correction):
        return
    low, high, is_mask = correction.low, correction.high, correction.mode == "mask"
    keys = [f"{_CORRECTION}.{name}" for name in (("low", "high") if low == 1 < high else ("high", "low"))]
    hint = f"set {_CORRECTION}.low: {0.5 if is_mask else 0} and {_CORRECTION}.high: {5 if is_mask else 2}"
    if low == high:
        effect = "masks nearly every token, so nothing is learnt" if is_mask else "makes every weight 1"
        yield error(keys, f"with both limits at 1, the correction {effect}", hint)
    elif is_mask and 1 in (low, high):
        yield warning(keys, "a mask with a limit at 1 drops about half of the weights, for their rounding errors", hint)
    elif is_mask and correction.level == "sequence" and high - low < _LEAST_SEQUENCE_BAND:
        yield warning(keys, f"the product of a long response's ratios is seldom between {low:g} and {high:g}", hint)


@rule("error", "warning", after=[no_learning_signal])
def unfillable_step(job: Job) -> Problems:
    """Dynamic sampling cannot fill a step.

    It keeps only the groups whose rewards differ. The job ends if a step is still not full after it has drawn
    `max_rounds` x `prompts_per_step` prompts. No group passes with one sample a prompt, or with greedy sampling. With
    `max_rounds: 1`, there is no prompt to replace a dropped group.

    Fails: algorithm={name: dapo, dynamic_sampling: {max_rounds: 1}}
    Passes: algorithm={name: dapo, dynamic_sampling: {max_rounds: 10}}
    """
    if not (sampling := job.algorithm.dynamic_sampling):
        return
    if not sampling.function and (found := identical_samples(job)):
        message = f"{found.cause}, so no group's rewards differ and dynamic sampling keeps none"
        yield error([found.key, _FILTER], message, f"{found.fix}, or set {_FILTER}: false")
    elif sampling.max_rounds == 1:
        message = "one round draws no spare prompt, so the job ends at the first group that is dropped"
        yield warning(f"{_FILTER}.max_rounds", message, f"set {_FILTER}.max_rounds: 10")


@rule("error", "warning", after=[unused_algorithm_setting])
def length_buffer(job: Job) -> Problems:
    """The length penalty's buffer is as long as the response, or longer.

    The buffer is the last part of `rollout.max_response_tokens`, not an addition to it. A buffer of the same length
    penalises every response from its first token, which is a warning. A longer buffer is an error.

    Fails: algorithm.overlong.buffer_tokens=4096
    Passes: algorithm.overlong.buffer_tokens=512
    """
    overlong, limit = job.algorithm.overlong, job.rollout.max_response_tokens
    if not overlong or not overlong.penalty or overlong.buffer_tokens <= (usual := default_buffer_tokens(limit)):
        return
    key, buffer = f"{_OVERLONG}.buffer_tokens", overlong.buffer_tokens
    hint = f"set {key}: {usual}, which is a fifth of rollout.max_response_tokens"
    if buffer > limit:
        yield error(key, f"a buffer of {buffer} tokens does not fit in a response of {limit}", hint)
    elif buffer == limit:
        yield warning(key, f"a buffer of all {limit} tokens penalises every response, however short", hint)
