# The start of every device's init: in new namespaces, it mounts the device's own cgroups in place of the host's.
set -eu
[ $$ = 1 ]

hierarchies=$(cut -d: -f2 /proc/self/cgroup)
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy in $hierarchies; do
    directory=/sys/fs/cgroup/${hierarchy#name=}
    case $hierarchy in name=*) hierarchy=none,$hierarchy ;; esac
    mkdir "$directory"
    mount -t cgroup -o "$hierarchy" cgroup "$directory"
done

