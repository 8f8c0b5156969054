# Runs early in the machine's boot, after sysctls.sh. /proc/sys stays read-only but for net.
set -eu
for hierarchy in $(findmnt -t cgroup -n -o TARGET); do
    mount -o remount,bind,rw "$hierarchy"
done
cover_sysctls
ln -sf /dev/null /dev/kmsg
# The host's swap is not this machine's.
head -1 /proc/swaps >/run/swaps
mount --bind /run/swaps /proc/swaps
[ -e /unplugged ] || sh /usr/lib/plug-in.sh
