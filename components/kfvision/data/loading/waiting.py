"""How a run tells of its wait for data. A launcher does so too, so this needs no torch."""

NOTEWORTHY_SHARE = 0.1
START = "the start of the loaders, which a longer training would not notice."


def describe_wait(share: float, cause: str) -> str:
    return f"{share:.0%} of the steps' time went to waiting for data" + (f", mostly for {cause}" if cause else "")
