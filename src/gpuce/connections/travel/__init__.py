"""A project's way to a host, and its results' way back. All of it blocks, and needs nothing that only Linux has.

`choosing` says what travels, `sending` has the host make a copy of that, and `fetching` brings back what was written
there. The daemon uses them for a frozen project, and `live` for a command that has no daemon.
"""
