"""The local queue: this machine, as a target."""
