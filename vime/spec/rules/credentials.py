"""Rules on credentials. A spec and its generated folder are committed, so neither may contain one."""

from vime.spec.credentials import may_be_credential, suspicion_of
from vime.spec.loading.exposure import find_credentials, secrets_hint
from vime.spec.loading.tree import KeyPath, dotted, is_reward
from vime.spec.models import Job
from vime.spec.planning.environment import RUN_TIME_VARIABLES
from vime.spec.rules.base import Problems, error, rule, warning


@rule("error", "warning")
def exposed_secret(job: Job) -> Problems:
    """A credential is written in the spec.

    It would be committed, and copied into the generated folder. Names under `secrets` are read from the launching
    shell instead. Every value is checked, by its name (`api_key`, `HF_TOKEN`, `--password`) and by its shape (a login
    or key in a URL, a bearer header, `sk-...`). Dummy values such as `EMPTY` and names of variables pass. A plain
    word in a variable such as MY_TOKEN is only a warning. Lint never prints the value.

    Fails: env.WANDB_API_KEY=not-a-real-key
    Passes: secrets=[WANDB_API_KEY]
    """
    found = dict(find_credentials(job))
    for path, text in found.items():
        if not _is_default(path, found):
            hint = secrets_hint(path, text, job.runtime == "upstream")
            yield error(dotted(path), f"{dotted(path)} holds a credential, which would be committed", hint)
    secrets = set(job.secrets)
    for name, value in job.env.items():
        if name in secrets:
            yield error(f"env.{name}", f"{name} is in both env and secrets", "remove it from env")
        elif value.startswith("$") and suspicion_of(name) in ("certain", "likely"):
            yield warning(f"env.{name}", f"the `$` in {name} is not expanded", secrets_hint(("env", name)))
        elif may_be_credential(name, value) and name not in (*RUN_TIME_VARIABLES, "PWD"):
            yield warning(f"env.{name}", f"{name} may be a credential", secrets_hint(("env", name)))


def _is_default(path: KeyPath, found: dict[KeyPath, str]) -> bool:
    """Whether the value is only a copy of the key that it defaults to."""
    sources: list[KeyPath] = [path[3:]] if is_reward(path[:4]) else []
    sources += [("data", "prompt_suffix")] if path[3:] == ("prompt_suffix",) else []
    if path in (("model", "weights"), ("model", "reference")):
        sources = [("model", "path"), ("model", "weights")]
    return any(source != path and found.get(source) == found[path] for source in sources)


@rule("error")
def reward_token(job: Job) -> Problems:
    """A reward's `token` cannot be sent.

    It goes to the reward's `url` as a bearer token. The spec gives only a variable's name. List that name under
    `secrets`, so that its value is passed from the launching shell to the driver.

    Fails: reward={url: "http://scorer.example/", token: SCORER_TOKEN}
    Passes: reward={url: "http://scorer.example/", token: SCORER_TOKEN}; secrets=[SCORER_TOKEN]
    """
    for owner, reward in job.custom_rewards.items():
        if not reward.token:
            continue
        key, in_function = f"{owner}.token", "read the secret from os.environ in a reward function"
        if job.runtime == "upstream":
            yield error(
                key, "upstream's train.py sends no token", f"remove it and {in_function}, or use runtime: bundled"
            )
        elif not reward.url:
            yield error(
                key, f"{owner} has a token, but no url to send it to", f"give a url, or remove it and {in_function}"
            )
        elif reward.token not in job.secrets:
            # Not by its value, which may be the token itself.
            hint = "give a variable's name, not the token; list it under `secrets`, and export it at the launch"
            yield error(key, f"`secrets` does not list the name in {key}", hint)
