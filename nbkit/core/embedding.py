"""To be written."""


class EmbeddingConfig:
    pass
