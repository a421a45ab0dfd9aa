"""An agent of two turns. It knows nothing of vime: `endpoint` has what any OpenAI client needs."""

import re
from typing import Any

from openai import OpenAI


def run(sample: Any, endpoint: Any) -> dict[str, float]:
    client = OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    messages = list(sample.messages)

    def number_in_reply() -> int | None:
        reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
        messages.append(reply)
        numbers = re.findall(r"\d+", reply.content or "")
        return int(numbers[-1]) if numbers else None

    is_first_right = number_in_reply() == int(sample.label)
    messages.append({"role": "user", "content": "Say only that number."})
    is_second_right = number_in_reply() == int(sample.label)
    return {"reward": is_first_right and is_second_right, "first_turn": is_first_right}
