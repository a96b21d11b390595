"""To be written."""


class Embeddings:
    pass
