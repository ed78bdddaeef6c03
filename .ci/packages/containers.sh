# Debian 12 does not have Apptainer.
set -euo pipefail
prefix=/var/cache/gpuce-lab/apptainer
[ -x $prefix/bin/apptainer ] || micromamba create -y -q -p $prefix -c conda-forge apptainer
