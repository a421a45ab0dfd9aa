"""What a credential looks like, so that lint can warn of one and never repeat it."""

import re

SECRET_NAME = r"(?:\w*_)?(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|TOKEN|SECRET|PASSWORD|PASSWD)"
URL_PASSWORD = r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"

_CREDENTIAL = rf"""(?i)\b{SECRET_NAME}["']?\s*[:=：]\s*("[^"]*"|'[^']*'|[^,}}\]]+)|({URL_PASSWORD})"""


def masked(text: str) -> str:
    """With a star for each character of a credential, so that columns stay where they are."""

    def hide(match: re.Match[str]) -> str:
        secret = match[1] or match[2]
        return match[0].removesuffix(secret) + "*" * len(secret)

    return re.sub(_CREDENTIAL, hide, text)
