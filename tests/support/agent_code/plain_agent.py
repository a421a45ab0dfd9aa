"""An agent on the standard library, which starts quickly. The row's `act` says what it does."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

_latest = []


def chat(base_url, key, messages):
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as reply:
        return json.load(reply)["choices"][0]["message"]


def act(row, base_url, key):
    action, messages = row.get("act"), [{"role": "user", "content": row["prompt"]}]
    if folder := row.get("folder"):
        daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        Path(folder, "record.json").write_text(json.dumps({"pids": [os.getpid(), daemon.pid], "env": dict(os.environ)}))
    if action == "never call":
        return 1
    messages += [chat(base_url, key, messages), {"role": "user", "content": "sure?"}]
    print("a line on stderr", file=sys.stderr, flush=True)
    if action == "hang":
        time.sleep(1000)
    if action == "raise":
        raise KeyError("oops")
    if action == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if action == "overflow":
        messages[-1]["content"] = "~" * 5000
    if action == "mishandle overflow":
        try:
            chat(base_url, key, [{"role": "user", "content": "~" * 5000}])
        except OSError:
            raise KeyError("oops")  # noqa: B904
    if action == "overflow before another call":
        try:
            chat(base_url, key, [{"role": "user", "content": "~" * 5000}])
        finally:
            chat(base_url, key, messages)
    if action == "edit":
        messages[1]["content"] = "I forget."
    while action == "loop":
        chat(base_url, key, messages)
    chat(base_url, key, messages)
    return row.get("returns")


def run(sample, endpoint):
    sample.metadata["model"] = endpoint.model
    return act(sample.row, endpoint.base_url, endpoint.api_key)


async def run_blocking_in_async(sample, endpoint):
    return run(sample, endpoint)


async def leave_a_task(sample, endpoint):
    async def call_later():
        await asyncio.sleep(0.1)
        chat(_latest[0].base_url, _latest[0].api_key, [{"role": "user", "content": "from an earlier episode"}])

    _latest[:] = [endpoint]
    await asyncio.sleep(0.2)
    _latest.append(asyncio.create_task(call_later()))
    return run(sample, endpoint)


def takes_one(sample):
    pass


if __name__ == "__main__":
    given = json.load(sys.stdin)
    result = act(given, os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    print("thinking aloud")
    print(given.get("prints") or json.dumps(result if isinstance(result, dict) else {"reward": result}), end="\r\n\n")
