"""From what the user typed to files on disk: the hub, folders and the conversion cache."""
