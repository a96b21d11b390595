"""To be written."""


class BoundingBox:
    pass


class CVResult:
    pass


class CVResults:
    pass
