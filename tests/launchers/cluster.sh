#!/usr/bin/env bash
# A Slurm cluster of a login host and two nodes. It is the first process of new network, process,
# mount and host name namespaces, so it reaches only itself, and all of it ends with this script.
# Usage: cluster.sh FOLDER, with Slurm's programs on the PATH, and its slurm.conf in SLURM_CONF.
set -euo pipefail
cd "$1"

ip link set lo up
# Neither Slurm nor Open MPI makes do with loopback. Both ends of this link are in here.
ip link add here type veth peer name there
ip address add 192.0.2.1/24 dev here
ip link set here up
ip link set there up
printf '127.0.0.1 localhost\n127.0.0.10 login\n127.0.0.11 node1\n127.0.0.12 node2\n' > hosts
mount --bind hosts /etc/hosts
# Through FUSE, the users' folder is no local disk, as it is none on NFS or Lustre.
mkdir home
bindfs --no-allow-other disk home

# Each host has its own name, shared memory and /var/tmp.
become() {
    hostname "$1"
    mount -t tmpfs none /dev/shm
    mount -t tmpfs none /var/tmp
}
export -f become

# Clusters track a step's processes by cgroup, which no daemon escapes. Here they are tracked by
# descent, and slurmstepd adopts their orphans (PR_SET_CHILD_SUBREAPER) to the same effect.
cat > slurmstepd <<EOF
#!$PYTHON -IS
import ctypes, os, sys
ctypes.CDLL(None).prctl(36, 1)
os.environ["LD_LIBRARY_PATH"] = "$LD_LIBRARY_PATH"
os.execv("$(type -P slurmstepd-wlm)", sys.argv)
EOF
chmod +x slurmstepd

become login
mungekey --create --keyfile munge.key
munged --force --key-file munge.key --socket "$PWD/munge" --pid-file "$PWD/munged.pid" \
    --log-file "$PWD/munged.log" --seed-file "$PWD/munged.seed"
slurmctld-wlm
for node in node1 node2; do
    unshare --mount --uts bash -c 'become "$0" && slurmd-wlm -N "$0" -d "$PWD/slurmstepd"' $node
done
echo up
read -r || true
