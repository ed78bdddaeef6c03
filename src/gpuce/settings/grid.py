"""What a site offers to the grid. It follows from whom the site lets in, and is set nowhere else."""

from __future__ import annotations

import os

from msgspec.structs import replace

from gpuce.home import user_settings_file
from gpuce.settings import Settings, convert, read_tables

# The WLCG's profile has this audience stand for every service.
_ANY_AUDIENCE = "https://wlcg.cern.ch/jwt/v1/any"
_USUAL_PORT = 8443


def read_for_site(name: str | None) -> Settings:
    """The settings for a command that publishes, under the name that its `--site` gave, if any."""
    tables = read_tables(user_settings_file(os.environ), bool(os.environ.get("GPUCE_CONFIG")), site_wide=True)
    settings = convert(tables, Settings)
    return replace(settings, site=replace(settings.site, name=settings.site.named(name)))


def served_vos(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*(one.vo for one in settings.serve.issuers), *settings.site.front_ends]))


def service_url(settings: Settings) -> str | None:
    """Users ask for tokens by the address that they use, which behind a proxy is not the one that is listened on."""
    audiences = [name for one in settings.serve.issuers for name in one.audience if name != _ANY_AUDIENCE]
    usual = f"https://{settings.site.public_host}:{_USUAL_PORT}" if settings.serve.issuers else None
    return next((name for name in audiences if name.startswith("https://")), usual)
