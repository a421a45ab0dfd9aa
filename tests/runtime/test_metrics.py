"""The figures that a step's samples give."""

from tests.support.models import make_model, make_tokenizer
from tests.support.parity import scored
from tests.support.rollouts import job_on, roll_out
from tests.support.specs import make_job
from vime.runtime.engines.replies import decode_reply, encode_choice
from vime.runtime.rollout.metrics import rollout_metrics
from vime.runtime.sample import Sample
from vime.runtime.transports.endpoint import Endpoint


def test_response_tokens_counts_what_the_model_wrote_and_no_inserted_text(tmp_path):
    async def use_a_tool(args, sample, sampling_params):
        await args.generate(sample, train=False)
        args.insert(sample, "the tool says a great deal")
        return await args.generate(sample)

    groups = roll_out(job_on(make_model(tmp_path / "model"), tmp_path), lambda prompt: "abc", use_a_tool)
    assert rollout_metrics(make_job(), scored(groups), 0)["response_tokens"] == 2 * (
        len(make_tokenizer().encode("abc")) + 1
    )


def test_a_masked_token_that_the_model_was_certain_of_still_counts():
    reply = {"choices": [encode_choice([5], [0.0], "stop")]}
    log_probs = decode_reply(Endpoint("engine", "127.0.0.1", 0, ""), reply, 1).log_probs
    sample = Sample(tokens=[4, 5, 6], response_length=2, loss_mask=[0, 0], rollout_log_probs=[*log_probs, 0.0])
    assert rollout_metrics(make_job(), scored([[[sample]]]), 0)["response_tokens"] == 1
