# Boots the Debian in ./root, after cgroups.sh. Its end is a power cut. File 9 is the control plane's network.
mount -t tmpfs tmpfs /run
mount --bind root root

outside() { nsenter --net=/proc/self/fd/9 "$@"; }
plug_in() {
    outside ip link delete "$CABLE" 2>/dev/null || true
    until ip link set dev0 name "$CABLE" netns /proc/self/fd/9 2>/dev/null; do sleep 0.02; done
    outside ip link set "$CABLE" up
    outside ip route add "$ADDRESS" dev "$CABLE"
}
plug_in &
systemd-nspawn --register=no --keep-unit --link-journal=no --resolv-conf=off --timezone=off --console=passive \
    --private-network --network-veth-extra=dev0:eth0 --system-call-filter='@keyring bpf' \
    --bind="$PODS" --bind-ro="$KUBECTL" -D root --boot 9<&-
