"""Debian's Chromium, for playwright."""

import shutil


def launch(playwright):
    """No name resolves, so it can reach only the service."""
    options = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
