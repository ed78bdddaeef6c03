"""`[site]`: the facts about a grid site that APEL and GLUE publish."""

from msgspec import Struct


class SiteSettings(Struct, frozen=True):
    name: str | None = None
