# Snakemake, Hydra and Optuna, for the plug-ins. They have an environment of their own, so that no other test can lean on them.
set -euo pipefail
prefix=/var/cache/gpuce-lab/workflows
wanted="snakemake==9.27.2 snakemake-interface-executor-plugins==9.4.0 hydra-core==1.3.8 omegaconf==2.3.1"
wanted+=" hydra-optuna-sweeper==1.3.0 optuna==2.10.1"
# They set few upper bounds, and this Optuna is far older than the libraries that it stands on.
wanted+=" snakemake-interface-common==1.23.0 snakemake-interface-logger-plugins==2.1.0 snakemake-interface-report-plugins==1.3.0"
wanted+=" snakemake-interface-scheduler-plugins==2.0.2 snakemake-interface-storage-plugins==4.4.1 pulp==3.3.2 configargparse==1.10.2"
wanted+=" sqlalchemy==2.0.59 alembic==1.20.1 numpy==2.4.6 scipy==1.17.1 cmaes==0.13.1"
[ "$(cat $prefix/.done 2>/dev/null)" != "$wanted" ] || exit 0
/usr/bin/python3 -m venv --clear $prefix
# Compiling all of SciPy would double the time. What the tests load is compiled by loading it once.
$prefix/bin/pip install --quiet --disable-pip-version-check --no-compile $wanted
env -u PYTHONDONTWRITEBYTECODE $prefix/bin/python -c "import hydra, optuna, snakemake.cli, snakemake.workflow"
echo "$wanted" >$prefix/.done
