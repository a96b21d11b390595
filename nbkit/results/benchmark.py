"""To be written."""


class Benchmark:
    pass
