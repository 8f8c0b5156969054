//! Where `join` puts things.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Begins each file of `join`'s that can have a comment.
pub const HEADER: &str = "# Made by `holdfast-edge join`, and removed by `holdfast-edge reset`.";

pub const DATA_DIR: &str = "/var/lib/holdfast";
/// Where systemd moves it, since the unit has a dynamic user.
pub const PRIVATE_DATA_DIR: &str = "/var/lib/private/holdfast";
pub const JOURNAL: &str = "/var/lib/holdfast-join.json";
pub const PROGRAM: &str = "/usr/local/bin/holdfast-edge";
/// The package replaces this file when it is installed later, so that its program then runs.
pub const OWN_EDGE_UNIT: &str = "/usr/lib/systemd/system/holdfast-edge.service";
pub const OWN_HOST_UNIT: &str = "/usr/lib/systemd/system/holdfast-host.service";
pub const KUBELET_ROOT: &str = "/var/lib/kubelet";
pub const KUBELET_CONFIG: &str = "/etc/holdfast/kubelet.json";
pub const KUBELET_DROP_INS: &str = "/etc/holdfast/kubelet.conf.d";
/// It sorts first, so that a network which a DaemonSet of the cluster adds later does not take over.
pub const NETWORK_FILE: &str = "00-holdfast.conflist";

pub const EDGE_UNIT: &str = "holdfast-edge.service";
pub const HOST_UNIT: &str = "holdfast-host.service";
pub const CONTAINERD_UNIT: &str = "containerd.service";
pub const KUBELET_UNIT: &str = "kubelet.service";

pub const LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10550);
pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 20, 1));
pub const TLS_LISTEN: SocketAddr = SocketAddr::new(ADDRESS, 10443);
pub const DNS: SocketAddr = SocketAddr::new(ADDRESS, 53);
pub const KUBELET: SocketAddr = SocketAddr::new(LISTEN.ip(), 10250);
pub const KUBELET_HEALTH: SocketAddr = SocketAddr::new(LISTEN.ip(), 10248);
