# JupyterLab with a Python kernel, for `gpuce forward`. No other test can lean on its environment.
set -euo pipefail
cache=/var/cache/gpuce-lab
[ -x $cache/python3.11/bin/python ] || micromamba create -y -q -p $cache/python3.11 -c conda-forge python=3.11
[ -x $cache/jupyter/bin/pip ] || $cache/python3.11/bin/python -m venv $cache/jupyter
$cache/jupyter/bin/pip install --quiet --disable-pip-version-check 'jupyterlab==4.*' 'ipykernel==6.*' 'websocket-client==1.*'
