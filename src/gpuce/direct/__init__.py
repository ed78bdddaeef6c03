"""A host's own queue, used by a command or a program with no daemon between: `--server ssh://DESTINATION`."""
