"""To be written."""


def bench() -> None:
    raise NotImplementedError
