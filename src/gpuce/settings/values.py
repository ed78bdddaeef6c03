"""The types of settings that are written with a unit."""


class Size(int):
    """Written as `512M`, held in bytes."""


class Duration(float):
    """Written as `30s`, held in seconds."""
