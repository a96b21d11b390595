"""Tool calls: how a family writes them, and reading them from a reply."""
