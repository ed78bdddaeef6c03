# PyTorch, for the example trainer. It has an environment of its own, so that no other test can lean on it.
set -euo pipefail
cache=/var/cache/gpuce-lab
[ -x $cache/python3.11/bin/python ] || micromamba create -y -q -p $cache/python3.11 -c conda-forge python=3.11
[ -x $cache/torch/bin/pip ] || $cache/python3.11/bin/python -m venv $cache/torch
$cache/torch/bin/pip install --quiet --disable-pip-version-check torch==2.13.0
