"""What a site offers to the grid. It follows from whom the site lets in, and is set nowhere else."""

from __future__ import annotations

import re

from msgspec.structs import replace

from gpuce.settings import Settings, read_for_command

# The WLCG's profile has this audience stand for every service.
_ANY_AUDIENCE = "https://wlcg.cern.ch/jwt/v1/any"


def read_for_site(name: str | None) -> Settings:
    """The settings for a command that publishes, under the name that its `--site` gave, if any."""
    settings = read_for_command()
    return replace(settings, site=replace(settings.site, name=settings.site.named(name)))


def served_vos(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*(one.vo for one in settings.serve.issuers), *settings.site.front_ends]))


def service_url(settings: Settings) -> str | None:
    """Users ask for tokens by the address that they use, which behind a proxy is not the one that is listened on."""
    for name in (name for one in settings.serve.issuers for name in one.audience if name != _ANY_AUDIENCE):
        if name.startswith("https://") or re.fullmatch(r"[\w.-]+:\d+", name):
            return "https://" + name.removeprefix("https://")
    return None
