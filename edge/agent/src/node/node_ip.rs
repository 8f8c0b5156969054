//! The Node's address as it is now. The kubelet takes it from the stored Node, which it cannot correct offline.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::host_api::Addresses;

/// What the root helper has said of the device's addresses.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DeviceIps {
    own: BTreeSet<IpAddr>,
    /// Of each family. It outlasts a cable that is pulled, since the helper then keeps the Node's address.
    last_primary: Vec<IpAddr>,
}

impl DeviceIps {
    /// Gives what is known after the helper's next answer.
    pub fn updated(&self, Addresses { own, mut primary }: Addresses) -> Self {
        let is_replaced = |old: &IpAddr| primary.iter().any(|new| new.is_ipv4() == old.is_ipv4());
        let kept: Vec<_> = self.last_primary.iter().copied().filter(|old| !is_replaced(old)).collect();
        primary.extend(kept);
        primary.sort();
        Self { own, last_primary: primary }
    }

    /// Whether the device has this address now.
    pub fn has(&self, ip: IpAddr) -> bool {
        self.own.contains(&ip)
    }

    /// Gives the address that takes the place of a stored one. One that the device has stays, since its owner may have
    /// chosen it.
    pub fn current(&self, stored: IpAddr) -> IpAddr {
        let primary = self.last_primary.iter().copied().find(|ip| ip.is_ipv4() == stored.is_ipv4());
        primary.filter(|_| !self.has(stored)).unwrap_or(stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_address_gives_way_only_to_another_of_its_family() {
        let [old, new, other, ipv6] = ["10.0.0.1", "10.0.0.2", "10.9.0.1", "fd00::1"].map(|it| it.parse().unwrap());
        let mut ips = DeviceIps::default();
        for (own, expected) in [
            (vec![], old),
            (vec![ipv6], old),
            (vec![other, old], old),
            (vec![new], new),
            (vec![], new),
            (vec![old], old),
        ] {
            ips = ips
                .updated(Addresses { primary: own.iter().copied().take(1).collect(), own: own.into_iter().collect() });
            assert_eq!(ips.current(old), expected);
        }
    }
}
