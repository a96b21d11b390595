"""To be written."""


def perplexity() -> None:
    raise NotImplementedError
