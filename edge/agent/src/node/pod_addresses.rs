//! The addresses that this node's pods have now, which the cluster may not know yet.

use std::collections::BTreeMap;
use std::net::{IpAddr, UdpSocket};

use ipnet::IpNet;

/// What the local view knows of the pods' addresses.
#[derive(Default, PartialEq)]
pub struct PodAddresses {
    /// Those of the Node. Some network plugins take their addresses from elsewhere.
    pub cidrs: Vec<IpNet>,
    /// Of the pods that have not ended.
    pub by_uid: BTreeMap<String, Vec<IpAddr>>,
}

impl PodAddresses {
    /// Whether a packet from this address comes from a pod of this node, or from the device itself.
    pub fn include(&self, address: IpAddr) -> bool {
        self.cidrs.iter().any(|cidr| cidr.contains(&address))
            || self.by_uid.values().flatten().any(|it| *it == address)
            || is_own(address)
    }
}

/// Whether the device itself has the address, and not only a pod. The kernel then answers from that same address. This
/// sends nothing.
pub fn is_own(address: IpAddr) -> bool {
    let source = || {
        let any = if address.is_ipv4() { IpAddr::from([0_u8; 4]) } else { IpAddr::from([0_u8; 16]) };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((address, 9))?;
        socket.local_addr()
    };
    address.is_loopback() || source().is_ok_and(|source| source.ip() == address)
}
