"""To be written."""


def evaluate() -> None:
    raise NotImplementedError
