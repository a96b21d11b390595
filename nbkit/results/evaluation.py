"""To be written."""


class Evaluation:
    pass
