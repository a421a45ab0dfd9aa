"""The URL reward, against a server on loopback."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.ranks import free_port
from vime.runtime.rewards import service
from vime.runtime.rewards.build import Scorers
from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.spec.models.rewards import CustomReward

PLAIN_URL = "http://127.0.0.1:{port}/score"
PRIVATE_URL = "http://me:hunter%402@127.0.0.1:{port}/hunter3/score?token=hunter4"


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(service, "PAUSES", (0.01, 0.01))
    for name in ("http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@asynccontextmanager
async def serving(handler, port):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield
    finally:
        await runner.cleanup()


def scores(handler, responses=("2",), url=PRIVATE_URL, port=None, token=None, **settings):
    port = port or free_port()

    async def run():
        hook = Scorers(None).of(CustomReward(url=url.format(port=port), token=token, **settings))
        async with serving(handler, port):
            try:
                samples = [Sample(prompt="1+1=", response=response, label=2) for response in responses]
                return [(await hook.score("row 7", None, s)).reward for s in samples]
            finally:
                await hook.close()

    return asyncio.run(run())


def replying(*replies):
    async def handler(request):
        handler.seen.append((request.path_qs, request.headers.get("Authorization"), await request.json()))
        status, text = replies[min(len(handler.seen), len(replies)) - 1]
        return web.Response(status=status, text=text, headers={"Location": "/elsewhere"})

    handler.seen = []
    return handler


@pytest.mark.parametrize(("text", "reward"), [("0", 0), ("-0.5", -0.5), ('{"reward": 1}', 1), ('{"score": 2}', 2)])
def test_the_sample_is_posted_and_the_number_is_read(text, reward):
    assert scores(handler := replying((200, text))) == [reward]
    body = {"prompt": "1+1=", "response": "2", "label": 2}
    assert handler.seen == [("/hunter3/score?token=hunter4", "Basic bWU6aHVudGVyQDI=", body)]


def test_a_busy_service_is_tried_again():
    assert scores(replying((503, ""), (429, ""), (200, "1"))) == [1]


@pytest.mark.parametrize(
    ("reply", "tries", "message"),
    [
        ((500, "no /hunter3/score?token=hunter4 for hunter@2"), 3, "answered 500: .* in 3 tries"),
        ((404, "where?"), 1, "answered 404: 'where"),
        ((401, "who is hunter*?"), 1, "answered 401; .* add `token: SCORER_TOKEN`"),
        ((307, ""), 1, "answered 307"),
        ((200, "<html>"), 1, "answered '<html>', not a number"),
        ((200, '{"reward": "1"}'), 1, "not a number"),
        ((200, "NaN"), 1, "must be a finite number"),
    ],
)
def test_a_bad_reply_fails_with_the_row_and_without_credentials(reply, tries, message, caplog):
    caplog.set_level("DEBUG", "vime")
    with pytest.raises(JobError, match=message) as raised:
        scores(handler := replying(reply))
    assert len(handler.seen) == tries
    assert "the reward at http://127.0.0.1:" in str(raised.value) and "row 7" in str(raised.value)
    assert "hunter" not in str(raised.value) + caplog.text


@pytest.mark.parametrize(("token", "header"), [("SCORER", "Bearer hunter5"), (None, "Basic bWU6cHc=")])
def test_a_token_is_sent_in_place_of_a_login_from_netrc(token, header, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("SCORER", "hunter5\r\n")
    assert scores(handler := replying((200, "1")), url=PLAIN_URL, token=token) == [1]
    assert handler.seen[0][1] == header


@pytest.mark.parametrize(
    ("value", "reply", "message"),
    [
        ("hunter5", (403, "hunter*** is wrong"), "403; export a token that the service accepts as SCORER"),
        ("hunter5", (500, "no Bearer hunter5"), "answered 500: 'no Bearer"),
        ("", (200, "1"), "SCORER, which is not set; export it"),
        ("Bearer hunter5", (200, "1"), "export the token alone"),
    ],
)
def test_a_token_that_fails_is_named_and_never_shown(value, reply, message, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("SCORER", value)
    with pytest.raises(JobError, match=message) as raised:
        scores(replying(reply), url=PLAIN_URL, token="SCORER")
    assert "hunter" not in str(raised.value) + caplog.text


def test_a_service_that_stays_down_fails_the_job():
    with pytest.raises(JobError, match=r"Connection refused\), in 3 tries") as raised:
        scores(replying((200, "1")), url=PRIVATE_URL.format(port=free_port()))
    assert "hunter" not in str(raised.value)


async def hanging_on_loop(request):
    await asyncio.sleep(600 if (await request.json())["response"] == "loop" else 0)
    return web.json_response(1)


def test_one_sample_that_times_out_scores_0_aloud(monkeypatch, caplog):
    monkeypatch.setattr(service, "TIMEOUT_SECONDS", 1.0)
    assert scores(hanging_on_loop, ["2", "loop", "2"]) == [1, 0, 1]
    assert "answers others; it scores 0" in caplog.text


def test_with_on_error_one_sample_that_times_out_is_a_failure():
    assert scores(hanging_on_loop, ["2", "loop", "2"], timeout=1, on_error=-1) == [1, -1, 1]


def test_a_service_that_answers_nothing_fails_the_job(monkeypatch):
    monkeypatch.setattr(service, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(JobError, match=r"no answer within 0\.05 s, in 3 tries"):
        scores(hanging_on_loop, ["loop"])


def test_the_users_proxy_is_used_unless_no_proxy_names_the_host(monkeypatch):
    port, closed = free_port(), f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
    assert scores(replying((200, "1")), url=closed, port=port) == [1]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(JobError, match="Connection refused"):
        scores(replying((200, "1")), url=closed, port=port)
