"""To be written."""


class Perplexity:
    pass
