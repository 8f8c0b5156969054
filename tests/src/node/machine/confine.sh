# Runs early in the machine's boot. /proc/sys stays read-only but for net, and the kubelet finds what it wants there.
set -eu
for hierarchy in $(findmnt -t cgroup -n -o TARGET); do
    mount -o remount,bind,rw "$hierarchy"
done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
ln -sf /dev/null /dev/kmsg
# The host's swap is not this machine's.
head -1 /proc/swaps >/run/swaps
mount --bind /run/swaps /proc/swaps
[ -e /unplugged ] || sh /usr/lib/plug-in.sh
