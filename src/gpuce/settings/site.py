"""`[site]`: the facts about a grid site that APEL and GLUE publish."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuce.model.errors import Refused
from gpuce.system.groups import is_among

# What to do in place of each key that `[site]` once had.
REMOVED = {
    "vos": "delete it. GLUE has the VOs of [[serve.issuers]] and [site.front_ends], and publish_vos is for APEL",
    "endpoint_url": "delete it. GLUE has the URL that is the audience under [[serve.issuers]]",
}


class SiteSettings(Struct, frozen=True):
    # As registered with the grid.
    name: str | None = None
    # The compute element's public name. Default: this machine's.
    host: str | None = None
    # The VO of jobs that name none.
    default_vo: str = "local"
    # For each VO, the accounts whose word for a job's subject is taken, written as `[system] admins` is.
    front_ends: dict[str, tuple[str, ...]] = {}

    # For APEL: the compute element's id (default: `HOST/TARGET`), and the benchmark of one CPU core.
    submit_host: str | None = None
    benchmark: Annotated[float, Meta(gt=0, le=9_999_999)] | None = None
    benchmark_type: Literal["hepscore23", "hepspec", "si2k"] = "hepscore23"
    # The VOs whose jobs APEL gets, or `*` for all. Default: those that the site serves.
    publish_vos: tuple[str, ...] | None = None

    # For GLUE.
    quality_level: Literal["development", "testing", "pre-production", "production"] = "production"
    connectivity_in: bool = False
    connectivity_out: bool = True
    # Of a batch system's nodes, which it does not tell: ID and VERSION_ID from their /etc/os-release.
    node_os: Annotated[str, Meta(pattern=r"^\S+ \S+$")] | None = None

    @property
    def public_host(self) -> str:
        return self.host or os.uname().nodename

    @property
    def fallback_vo(self) -> str:
        return self.default_vo.strip() or "local"

    def trusts(self, uid: int, vo: str | None) -> bool:
        """Whether this account may say which subject a job of this VO is from."""
        return uid == 0 or is_among(self.front_ends.get(vo or "", ()), uid)

    def named(self, option: str | None) -> str:
        """The site's name: what `--site` says, or else the settings."""
        name = (option or self.name or "").strip()
        if not name:
            raise Refused("which site? Give --site NAME, or set name under [site] in the settings")
        if not all(c.isascii() and (c.isalnum() or c in "-_.") for c in name) or len(name) > 255:
            raise Refused(f"{name[:60]!r} is not a site's name; use letters, digits, '-', '_' and '.'")
        return name
