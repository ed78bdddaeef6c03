#!/bin/bash
# Linux's NFS server, and two login nodes whose /home is on it, in one guest kernel. See guest.sh and common.sh.
# Each node has its own name, address, processes, boot id, /run, /tmp and NFS client, with its own caches and locks.
#
#   STATE_DIR/on HOST USER CMD...   HOST is server, login1, login2 or a node; USER is root, alice or bob
#   STATE_DIR/run CMD...            as root on the server, where the export is /export
#   STATE_DIR/urun CMD...           as alice on login1
#
# /home is mounted with NFS_OPTIONS (vers=4.2), and root is squashed. The same export is at /nfs/v4, /nfs/v3 and
# /nfs/nolock too. At /nfs/cached a client trusts what it knows of a folder for ten minutes. To try by hand:
#   run tc qdisc add dev br0 root netem loss 100%   stalls the server, until `tc qdisc del dev br0 root`
#   run tc qdisc add dev br0 root netem delay 1ms   makes the server further away
#   run setquota -u alice 0 20M 0 0 /export         gives a quota
#   on login1 root cat /proc/self/mountstats        counts operations
#
# WITH_SLURM=1 adds a third client, node1, as the one node of a Slurm's usual partition, with four declared GPUs and no
# accounting. The partition `wide` also has node2, a fourth client, and `urgent` preempts the jobs on either.
. "$(dirname "$0")/guest.sh"

first_boot() {
    printf '%s\n' '127.0.0.1 localhost' '198.51.100.1 server' '198.51.100.11 login1' '198.51.100.12 login2' \
        '198.51.100.21 node1' '198.51.100.22 node2' >/etc/hosts
    cat >/usr/local/bin/on <<'END'
#!/bin/bash
host=$1 user=$2; shift 2
enter=(); [ "$host" = server ] || enter=(nsenter -t "$(cat "/run/$host.pid")" -n -u -i -m -p)
home=$(getent passwd "$user" | cut -d: -f6)
exec "${enter[@]}" setpriv --reuid "$user" --regid "$user" --init-groups env -i -C "$home" HOME="$home" \
    USER="$user" LOGNAME="$user" LANG=C.UTF-8 PATH=/usr/local/bin:/usr/sbin:/usr/bin "$@"
END
    chmod +x /usr/local/bin/on
    mkdir -p /export /nfs/{v4,v3,nolock,cached} /var/lib/nfs/{sm,sm.bak,v4recovery,rpc_pipefs}
    touch /var/lib/nfs/{etab,rmtab}
    echo '_rpc:x:4300:65534::/run/rpcbind:/usr/sbin/nologin' >>/etc/passwd
    echo '/export 198.51.100.0/24(rw,sync,no_subtree_check,root_squash)' >/etc/exports
}

start_node() {  # NAME ADDRESS
    unshare --net --uts --ipc --mount --pid --fork --mount-proc tini -- sleep infinity &
    wait_for 30 "pgrep -x -P $! tini"; pgrep -P $! >"/run/$1.pid"
    ip link add "$1" master br0 up type veth peer name eth0 netns "$(cat "/run/$1.pid")"
    on "$1" root bash -ec "hostname $1; ip link set lo up; ip addr add $2/24 dev eth0; ip link set eth0 up
        for d in /run /tmp /dev/shm /var/lib/nfs; do mount -t tmpfs tmpfs \$d; done; chmod 755 /run
        cat /proc/sys/kernel/random/uuid >/run/boot_id; mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
        mkdir -p /run/rpcbind /var/lib/nfs/sm{,.bak}; rpcbind; rpc.statd --no-notify
        mount -t nfs -o nosharecache,$NFS_OPTIONS server:/export /home
        mount -t nfs -o nosharecache,vers=4.2 server:/export /nfs/v4
        mount -t nfs -o nosharecache,vers=3 server:/export /nfs/v3
        mount -t nfs -o nosharecache,vers=3,nolock server:/export /nfs/nolock
        mount -t nfs -o nosharecache,vers=4.2,acdirmin=600,acdirmax=600 server:/export /nfs/cached"
}

start_slurm() {
    start_node node1 198.51.100.21; start_node node2 198.51.100.22
    mkdir -p /etc/slurm /etc/lab/{ctld,spool,dev}; mungekey -c -k /etc/lab/munge.key
    for name in 0 1 2 3; do mknod -m 666 /etc/lab/dev/nvidia$name c 1 3; done
    echo 'Name=gpu Type=a100 File=/etc/lab/dev/nvidia[0-3]' >/etc/slurm/gres.conf
    printf '%s\n' ClusterName=test SlurmctldHost=server SlurmUser=root StateSaveLocation=/etc/lab/ctld \
        SlurmdSpoolDir=/etc/lab/spool MailProg=/bin/true MpiDefault=none ProctrackType=proctrack/linuxproc \
        TaskPlugin=task/none SelectType=select/cons_tres DefMemPerCPU=100 SlurmdParameters=config_overrides ReturnToService=2 KillWait=5 \
        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1 GresTypes=gpu \
        JobCompType=jobcomp/filetxt JobCompLoc=/etc/lab/jobcomp.txt PreemptType=preempt/partition_prio PreemptMode=CANCEL \
        'NodeName=node[1-2] CPUs=8 RealMemory=8000 Gres=gpu:a100:4' \
        'PartitionName=wide Nodes=node[1-2] LLN=YES' 'PartitionName=urgent Nodes=node[1-2] PriorityTier=9' \
        'PartitionName=gpu Nodes=node1 Default=YES MaxTime=1-00:00:00 State=UP' >/etc/slurm/slurm.conf
    for name in server login1 login2 node1 node2; do
        on $name root sh -c 'mkdir -p /run/munge; munged --force --key-file /etc/lab/munge.key --log-file /run/munge/log'
    done
    on server root slurmctld
    # slurmd looks for cgroups even when it uses none.
    for name in node1 node2; do
        on $name root sh -ec "mount -t tmpfs tmpfs /sys/fs/cgroup; mkdir /sys/fs/cgroup/systemd
            mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd; slurmd"
    done
    wait_for 120 '[ "$(sinfo -h -p wide -t idle -o %D)" = 2 ]'
}

as_init() {
    hostname server; modprobe -a loop quota_v2 nfsd nfsv3 nfsv4 veth bridge sch_netem
    ip link add br0 up type bridge; ip addr add 198.51.100.1/24 dev br0
    # Version 4 needs a root that can be exported, which an overlay cannot. So the export lies under one that can.
    local name
    truncate -s 512M /export.img; mkfs.ext4 -q -m 0 -O quota /export.img; mount -o loop,usrquota /export.img /export
    for name in alice bob; do install -d -m 700 -o $name -g $name /export/$name; done
    mkdir -p /run/nfsroot/export /run/rpcbind /run/sshd
    mount --bind /export /run/nfsroot/export
    printf '[exports]\nrootdir=/run/nfsroot\n' >/etc/nfs.conf
    mount -t nfsd nfsd /proc/fs/nfsd
    rpcbind; rpc.statd --no-notify; exportfs -r; rpc.mountd; rpc.nfsd 8
    echo Y >/proc/fs/nfsd/v4_end_grace; echo Y >/proc/fs/lockd/nlm_end_grace
    start_node login1 198.51.100.11; start_node login2 198.51.100.12
    [ -z "$WITH_SLURM" ] || start_slurm
    mount --bind /export /home  # the same homes on a local disk, to compare with
    /usr/sbin/sshd -f /etc/lab/sshd_config
    touch "$S/share/up"; exec tini -- sleep infinity
}

case $ACTION in
up)
    need_debs busybox-static e2fsprogs openssh-server ${WITH_SLURM:+slurm-wlm munge}; unpack
    ns_up lab GUEST_PREFIX="$PKG" GUEST_MEMORY="${GUEST_MEMORY:-}" NFS_OPTIONS="${NFS_OPTIONS:-vers=4.2}" \
        WITH_SLURM="${WITH_SLURM:-}"
    printf '#!/bin/sh\nexec %s root /usr/local/bin/on "$@"\n' "$S/ssh" >"$S/on"; chmod +x "$S/on"
    printf '#!/bin/sh\nexec %s server root "$@"\n' "$S/on" >"$S/run"
    printf '#!/bin/sh\nexec %s login1 alice "$@"\n' "$S/on" >"$S/urun"
    "$S/urun" findmnt -n -o SOURCE,OPTIONS /home ;;
down) ns_down; rm -f "$S"/{on,ssh,disk} ;;
inside) start_guest NFS_OPTIONS="$NFS_OPTIONS" WITH_SLURM="$WITH_SLURM" ;;
boot | init) PATH=/usr/local/bin:$PATH; $ACTION ;;
*) exit 2 ;;
esac
