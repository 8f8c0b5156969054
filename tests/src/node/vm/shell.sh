# Runs each script that comes over the serial port, and answers with its status and its two outputs.
until [ -e /dev/virtio-ports/shell ]; do sleep 0.5; done
exec 3<>/dev/virtio-ports/shell
while read -r script <&3; do
    echo "$script" | base64 -d >/run/script
    sh /run/script >/run/stdout 2>/run/stderr </dev/null 3>&-
    echo "$? $(base64 -w0 /run/stdout) $(base64 -w0 /run/stderr)" >&3
done
