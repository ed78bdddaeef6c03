# What Debian 12 does not have: HTCondor, a newer Slurm, Kubernetes, and the oldest Python that a batch node may have.
set -euo pipefail
cache=/var/cache/gpuce-lab
mkdir -p $cache
../tests/lab/htcondor-install.sh $cache/htcondor
../tests/lab/slurm-install.sh $cache/slurm-24.11
[ -x $cache/kubernetes/bin/kubelet ] ||
    micromamba create -y -q -p $cache/kubernetes -c conda-forge kubernetes-server kubernetes-node kubernetes-client etcd
[ -x $cache/python3.9/bin/python3.9 ] || micromamba create -y -q -p $cache/python3.9 -c conda-forge python=3.9
