#!/bin/bash
# slurm-install.sh PREFIX
# Unpacks Debian 13's Slurm 24.11 and its libraries under PREFIX, for SLURM_PREFIX in slurm.sh, and points the programs
# at that glibc. Nothing is installed system-wide.
set -euo pipefail
P=$(realpath -m "$1"); A=$P/.apt
[ ! -e "$P/.done" ] || exit 0
mirror() { apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p; }
[ -n "$(mirror)" ] || apt-get update -qq
command -v patchelf >/dev/null || DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 \
    install -y --no-install-recommends patchelf
mkdir -p "$A"/{lists/partial,cache/archives/partial,empty}; : >"$A/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${MIRROR:-$(mirror)} trixie main" >"$A/sources.list"
O=(-qq -o Dir::Etc::SourceList="$A/sources.list" -o Dir::Etc::SourceParts="$A/empty" -o Dir::State::Lists="$A/lists"
   -o Dir::Cache="$A/cache" -o Dir::State::status="$A/status" -o Debug::NoLocking=1)
apt-get "${O[@]}" update
apt-get "${O[@]}" install -y --download-only --no-install-recommends \
    slurmctld slurmd slurmdbd slurm-client slurm-wlm-mysql-plugin liblua5.1-0
for d in "$A"/cache/archives/{slurm,lib,zlib}*.deb; do dpkg -x "$d" "$P"; done
L=$P/usr/lib/x86_64-linux-gnu
for d in "$A"/cache/archives/slurm*.deb; do dpkg --fsys-tarfile "$d" | tar t; done | while read -r f; do
    f=$P/$f
    [ -f "$f" ] && [ ! -L "$f" ] && [ "$(head -c4 "$f" | tr -d '\0')" = $'\x7fELF' ] || continue
    patchelf --force-rpath --set-rpath "$L:$L/slurm-wlm" "$f"
    if patchelf --print-interpreter "$f" >/dev/null 2>&1; then
        patchelf --set-interpreter "$L/ld-linux-x86-64.so.2" "$f"
    fi
done
rm -rf "$A"
touch "$P/.done"
