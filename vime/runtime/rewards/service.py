"""Gets rewards from an HTTP service."""

import asyncio
import json
import logging
import os
import re
from typing import Any
from urllib.parse import unquote

import aiohttp
from yarl import URL

from vime.runtime.sample import Sample
from vime.runtime.system.errors import JobError
from vime.spec.models.rewards import CustomReward

REQUESTS_IN_FLIGHT = 64
TIMEOUT_SECONDS = 60.0
PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)  # seconds before each retry

log = logging.getLogger(__name__)


class Unavailable(Exception):
    """A failure that a retry may fix."""


class Refused(Exception):
    """A failure that a retry cannot fix."""


class RewardService:
    def __init__(self, reward: CustomReward) -> None:
        url, token, self._has_on_error = str(reward.url), reward.token, reward.on_error is not None
        try:
            self.url = URL(url)
            # Any other part may hold a credential.
            self.name = str(self.url.origin())
        except ValueError:
            raise JobError("the reward's url has no valid host and port; correct it") from None
        self.timeout = reward.timeout or TIMEOUT_SECONDS
        self._token_name, self._token = token, _read_token(token) if token else None
        parts = [self._token, self.url.user, self.url.password, *self.url.query.values(), *self.url.parts[1:]]
        raw_parts = re.split(r"[/?&=@:]", url)
        self._secrets = {part for part in [*parts, *(p for p in raw_parts if unquote(p) in parts)] if part}
        self._session: aiohttp.ClientSession | None = None
        self._slots = asyncio.Semaphore(REQUESTS_IN_FLIGHT)
        self._last_answered: bytes | None = None

    async def score(self, args: Any, sample: Sample) -> Any:
        fields = {name: getattr(sample, name) for name in ("prompt", "response", "label")}
        body = json.dumps(fields | ({"metadata": sample.metadata} if sample.metadata else {}), default=str)
        async with self._slots:  # waiting for a slot does not count towards the timeout
            return await self._score(body.encode())

    async def _score(self, body: bytes) -> Any:
        timeouts = 0
        for pause in (0, *PAUSES):
            await asyncio.sleep(pause)
            try:
                return await self._post(body)
            except Unavailable as error:
                cause = str(error)
            except TimeoutError:
                cause, timeouts = f"no answer within {self.timeout:g} s", timeouts + 1
                if timeouts > 1 and await self._is_up():
                    if self._has_on_error:
                        raise Unavailable(f"{cause} twice, although it answers other samples") from None
                    log.warning(f"{self.name} timed out twice on a sample, but answers others; it scores 0")
                    return 0.0
            log.debug(f"{self.name}: {cause}")
        raise Unavailable(f"{cause}, in {len(PAUSES) + 1} tries; check that the service is up")

    async def _is_up(self) -> bool:
        """Repeats an answered request, to tell whether the whole service hangs or only one sample does."""
        try:
            return self._last_answered is not None and await self._post(self._last_answered) is not None
        except (Unavailable, TimeoutError):
            return False

    async def _post(self, body: bytes) -> Any:
        if self._session is None:
            # Only this session uses the proxy variables. The engines are always reached directly.
            self._session = aiohttp.ClientSession(
                trust_env=True,
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=self.timeout),
                middlewares=[self._with_token] if self._token else [],
            )
        try:
            async with self._session.post(self.url, data=body, allow_redirects=False) as reply:
                status, text = reply.status, await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            # Its own text can hold the whole URL, or the proxy's.
            number = getattr(error, "errno", None) or 0
            is_plain = number > 0 and not isinstance(error, aiohttp.ClientSSLError)
            detail = f" ({os.strerror(number)})" if is_plain else ""
            raise Unavailable(type(error).__name__ + detail) from None
        if status in (401, 403):
            # Its page is left out: services often quote a part of the credential that they refuse.
            raise Refused(f"it answered {status}; {self._login_advice()}")
        if not 200 <= status < 300:
            kind = Unavailable if status >= 500 or status in (408, 429) else Refused
            raise kind(f"it answered {status}: {self._excerpt(text)}")
        if (reward := _reward_in(text)) is None:
            raise Refused(f'it answered {self._excerpt(text)}, not a number or {{"reward": number}}')
        self._last_answered = body
        return reward

    async def _with_token(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Sets the bearer token, over any ~/.netrc login. With a plain header, aiohttp would refuse to send either."""
        request.headers["Authorization"] = f"Bearer {self._token}"
        return await send(request)

    def _login_advice(self) -> str:
        if self._token_name:
            return f"export a token that the service accepts as {self._token_name}, and start the job again"
        return (
            "if it wants a bearer token, export that as SCORER_TOKEN, add `token: SCORER_TOKEN` beside the `url`, "
            "and list the name in `secrets`; "
            "a user and password go in ~/.netrc of the head, or of its container"
        )

    def _excerpt(self, text: str) -> str:
        """Quotes the start of a reply without credentials, since an error page may repeat the request."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(secret)}(?![a-zA-Z0-9])", "***", text)
        return repr(text[:200])

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._session, self._slots = None, asyncio.Semaphore(REQUESTS_IN_FLIGHT)


def _read_token(name: str) -> str:
    """Reads the token from the environment, without the line end that a file saved on Windows leaves."""
    token = os.environ.get(name, "").strip()
    if not token:
        raise JobError(f"the reward's token is the secret {name}, which is not set; export it in the launching shell")
    if not re.fullmatch(r"[!-~]+", token):
        raise JobError(f"the secret {name} holds a space or is not ASCII; export the token alone, without `Bearer`")
    return token


def _reward_in(text: str) -> float | dict[str, Any] | None:
    """The reply's number, or its map if that has one."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    number = value.get("reward", value.get("score")) if isinstance(value, dict) else value
    return value if isinstance(number, int | float) else None
