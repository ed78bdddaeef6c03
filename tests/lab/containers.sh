#!/bin/bash
# Docker, Podman and Apptainer, each with a small image, and device files with no driver behind them.
# The image is localhost/box, and for Apptainer STATE_DIR/box.sif or box.dir. See common.sh for usage.
# The action `rootless` adds what needs no daemon and no cgroup to another system's running lab.
. "$(dirname "$0")/common.sh"
APPTAINER=${APPTAINER_PREFIX:-/var/cache/gpuce-lab/apptainer}
case $ACTION in
up)
    need_debs podman runc docker.io uidmap busybox-static
    [ -x "$APPTAINER/bin/apptainer" ] || micromamba create -y -q -p "$APPTAINER" -c conda-forge apptainer
    ns_up box APPTAINER_PREFIX="$APPTAINER"; exit ;;
down)
    ns_down
    # Cgroups outlive the namespaces, and the last processes take a moment to leave them.
    for group in $(cat "$S/cgroups" 2>/dev/null); do
        wait_for 30 "[ ! -d $group ] || find $group -depth -type d -delete"
    done
    exit ;;
inside | rootless) ;;
*) exit 2 ;;
esac
cd "$S"

# A /dev of our own. Opening one of its cards fails with ENXIO if that is allowed, and otherwise if it is not.
mkdir devices; mount -t tmpfs -o mode=755,nosuid tmpfs devices
cp -a /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr} devices
mkdir devices/{pts,shm,dri,mqueue}; ln -s pts/ptmx devices/ptmx
mount -t devpts -o newinstance,ptmxmode=666 devpts devices/pts; mount -t tmpfs tmpfs devices/shm
mount -t mqueue mqueue devices/mqueue
minor=0
for node in nvidia{0,1,2,3} nvidiactl nvidia-uvm kfd dri/renderD{128..135}; do
    mknod -m 666 "devices/$node" c 60 $((minor++))  # 60 is set aside for experiments
done
mount --move devices /dev; mount --make-rshared /

mkdir -p etc box/{bin,etc,tmp,usr/bin,usr/lib,usr/lib64} var-lib /run/user/4242; chmod 1777 box/tmp
chown 4242 /run/user/4242; chmod 700 /run/user/4242
echo alice:200000:65536 >etc/subids
for file in subuid subgid; do mount --bind etc/subids /etc/$file; done
cat >etc/containers.conf <<CONF
[containers]
default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
CONF
cat >>env <<ENV
export CONTAINERS_CONF=$S/etc/containers.conf STORAGE_DRIVER=vfs DOCKER_HOST=unix://$S/docker.sock
export PATH=\$PATH:$APPTAINER/bin
ENV

# BusyBox, and one program that is linked dynamically.
cp /bin/busybox box/bin; for name in $(busybox --list | grep -vx busybox); do ln -s busybox "box/bin/$name"; done
ln -s usr/lib usr/lib64 box; cp /usr/bin/true box/usr/bin/dynamic
for library in $(ldd /usr/bin/true | grep -o '/lib[^ ]*'); do install -D "$library" "box/usr$library"; done
echo 'root:x:0:0::/root:/bin/sh' >box/etc/passwd; echo 'root:x:0:' >box/etc/group
tar -C box -cf box.tar .
image=(--change 'ENV PATH=/bin:/usr/bin' --change 'ENV LD_LIBRARY_PATH=/opt/image/lib'
    --change 'CMD ["echo", "its own command"]' box.tar localhost/box)
as_alice() { setpriv --reuid 4242 --regid 4242 --clear-groups env HOME="$S/home" "$@"; }
. ./env
as_alice podman import -q "${image[@]}" >log/images.log 2>&1
as_alice podman save -q -o home/box.tar localhost/box
as_alice apptainer -q build home/box.sif docker-archive:home/box.tar >>log/images.log 2>&1
as_alice apptainer -q build --sandbox home/box.dir home/box.sif >>log/images.log 2>&1
mv home/box.{sif,dir} .
[ "$ACTION" = inside ] || exit 0

# The runtimes make their cgroups below ours, which they take for the root.
while IFS=: read -r _ controller own; do
    mount=/sys/fs/cgroup/${controller#name=}
    [ -n "$controller" ] || [ ! -d "$mount/unified" ] || mount+=unified
    [ -e "$mount$own/cgroup.procs" ] || continue
    group=$mount$own/${S##*/}; mkdir "$group"; echo "$group" >>cgroups
    [ "$controller" != cpuset ] || for list in cpus mems; do cat "$group/../cpuset.$list" >"$group/cpuset.$list"; done
    mount --bind "$group" "$mount"
    echo "echo \$\$ >$mount/cgroup.procs" >>env
done </proc/self/cgroup
echo 'set -- unshare --cgroup "$@"' >>env
. ./env

mount --bind var-lib /var/lib  # Podman keeps root's images there
podman import -q "${image[@]}" >>log/images.log 2>&1
echo '{}' >etc/daemon.json; mkdir etc/docker; mount --bind etc/docker /etc/docker
unshare --cgroup setsid dockerd --config-file etc/daemon.json -H "$DOCKER_HOST" --group alice \
    --data-root "$S/docker" --exec-root /run/docker --storage-driver vfs --oom-score-adjust 0 \
    --bridge none --iptables=false --ip-forward=false --ip-masq=false >log/dockerd.log 2>&1 &
wait_for 120 "docker version"
docker import "${image[@]}" >>log/images.log
