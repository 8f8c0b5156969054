//! What marks a Node as an edge's.

/// The key of an edge Node's label, whose value is `true`, and of its taint.
pub const EDGE_LABEL: &str = "holdfast.io/edge";

/// The DaemonSet of the chart's CoreDNS, in `kube-system`.
pub const DNS_DAEMON_SET: &str = "holdfast-dns";

/// Whether a pod's namespace and name are those that `DNS_DAEMON_SET` gives its pods.
pub fn is_dns_pod(namespace: &str, name: &str) -> bool {
    namespace == "kube-system" && name.rsplit_once('-').is_some_and(|(owner, _)| owner == DNS_DAEMON_SET)
}
