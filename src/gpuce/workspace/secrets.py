"""Files that look like secrets, by their names alone."""

from __future__ import annotations

import re
from fnmatch import translate

_FOLDERS = frozenset([".ssh", ".aws", ".azure", ".gnupg", ".kube", ".globus", ".secrets"])
_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".pgpass", ".pypirc", ".npmrc", ".s3cfg"),
    *(".git-credentials", ".htpasswd", "kaggle.json", "rclone.conf", "kubeconfig", "*.tfvars", "*.keytab"),
    *(
        "id_rsa*",
        "id_dsa*",
        "id_ecdsa*",
        "id_ed25519*",
        "*.pem",
        "*.key",
        "*.p12",
        "*.pfx",
        "*.ppk",
        "x509up_u*",
    ),
    *("token", "token.txt", "token.json", "*.token", ".*_token", "*api_key", "*api_key.txt", "*.secret"),
    *("client_secret*.json", "*service[-_]account*.json"),
    *(
        stem + suffix
        for stem in ("*credentials", "secret", "secrets", ".secrets")
        for suffix in ("", ".json", ".yaml", ".yml", ".toml", ".ini", ".txt", ".csv")
    ),
)
_SECRET = re.compile("|".join(map(translate, _NAMES)))
_HARMLESS = ".example", ".sample", ".template", ".dist", ".pub"


def looks_secret(path: str) -> bool:
    parts = path.lower().split("/")
    if not _FOLDERS.isdisjoint(parts) or parts[-2:] == [".docker", "config.json"]:
        return True
    return bool(_SECRET.match(parts[-1])) and not parts[-1].endswith(_HARMLESS)
