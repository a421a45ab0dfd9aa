"""What the tests of `vime import` and `runtime: upstream` compare."""

_TRAINING = {"seed", "placement", "model", "data", "reward", "rollout", "train", "algorithm", "eval"}


def training_settings(job):
    """By dotted key. Without a KL term, nothing reads the reference or the estimator."""

    def flat(section, prefix):
        for name, value in section.items():
            yield from (flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)])

    unread = () if job.algorithm.kl_loss_coef else ("model.reference", "algorithm.kl_type")
    settings = flat(job.model_dump(mode="json", include=_TRAINING), "")
    return {key: value for key, value in settings if key not in unread}
