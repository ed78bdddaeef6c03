# Snakemake, Hydra and Optuna, for the plug-ins. They have an environment of their own, so that no other test can lean on them.
set -euo pipefail
prefix=/var/cache/gpuce-lab/workflows
wanted="snakemake==9.27.2 snakemake-interface-executor-plugins==9.4.0 hydra-core==1.3.8 omegaconf==2.3.1"
wanted+=" hydra-optuna-sweeper==1.3.0 optuna==2.10.1"
[ "$(cat $prefix/.done 2>/dev/null)" != "$wanted" ] || exit 0
/usr/bin/python3 -m venv --clear $prefix
# Compiling all of SciPy would double the time. What the tests load is compiled by loading it once.
$prefix/bin/pip install --quiet --disable-pip-version-check --no-compile $wanted
env -u PYTHONDONTWRITEBYTECODE $prefix/bin/python -c "import hydra, optuna, snakemake.cli, snakemake.workflow"
echo "$wanted" >$prefix/.done
