"""Questions that take more than one request to answer."""
