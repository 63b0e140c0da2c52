"""What each kind of repeated data in /symptoms means, and its fix. A rank's warning and `explain` say the same."""

REPEATS = "same samples in workers", "cached epoch", "same order", "same draws in workers", "same draws in epochs"
"""The most harmful first."""
IN_WORKERS = "same samples in workers", "same draws in workers"
"""More workers would repeat more."""

_SEED = "torch.utils.data.get_worker_info().seed % 2**32"


def describe_repeat(name: str, subject: str, detail: str) -> tuple[str, str]:
    """The evidence, and the fix without a full stop."""
    if name == "same samples in workers":
        return (
            f"Each of the {detail} DataLoader workers reads the same samples from {subject}, so an epoch has each"
            f" sample {detail} times.",
            "Split the stream in __iter__: info = torch.utils.data.get_worker_info(), then"
            " itertools.islice(samples, info.id, None, info.num_workers). If the samples are drawn at random, seed"
            " their generator with info.seed",
        )
    if name == "cached epoch":
        return (
            f"The DataLoader of {subject} ran out at step {detail} and was not read again. Its batches stay in memory,"
            " as itertools.cycle keeps them, so they are never shuffled or augmented again.",
            "Replace itertools.cycle(loader) by a loop that iterates over the DataLoader again in each epoch",
        )
    if name == "same order":
        fix = "Seed once before training, and not in each epoch or evaluation, or add the epoch to the seed"
        if detail == "persistent_workers":
            fix = f"Use persistent_workers=False. The new epoch does not reach such workers' copies of {subject}"
        elif detail:
            fix = f"Call set_epoch(epoch) on the {subject} before each epoch, ahead of the loop over the DataLoader"
        return f"{subject} gives the samples in the same order as in the epoch before.", fix
    is_global = not subject.startswith("the ")
    generator = f"the global generator of {subject}" if is_global else subject
    fix = f"Seed that generator in a worker_init_fn, with {_SEED}. get_worker_info().dataset is the worker's copy"
    if is_global:
        fix = f"Seed only once before training. In a worker_init_fn, seed with {_SEED}, which changes each epoch"
    if name == "same draws in workers":
        return f"All {detail} DataLoader workers draw the same random numbers from {generator}.", fix
    if detail == "0":
        fix = "Seed once before training, and not in each epoch or evaluation, or add the epoch to the seed"
    return f"Loading draws the same random numbers from {generator} as in the epoch before.", fix
