//! When a pod or the kubelet must be restarted, since neither would notice a change by itself.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use holdfast_common::backoff::Backoff;

use crate::node::node_ip::DeviceIps;
use crate::node::progress::{Progress, Reported};

/// A restart has shown its effect by then, and a kubelet that has just started has registered.
const FIRST_PAUSE: Duration = Duration::from_secs(45);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);

/// When the next restart may come.
struct Turns {
    backoff: Backoff,
    next: Instant,
}

impl Turns {
    fn new(first: Instant) -> Self {
        Self { backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), next: first }
    }

    fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.backoff.pause();
        }
        is_due
    }
}

/// The restarts of a kubelet whose Node is gone. A kubelet registers its Node only when it starts.
#[derive(Default)]
pub struct KubeletRestarts(Option<Turns>);

impl KubeletRestarts {
    /// Whether the kubelet is to be restarted now. A yes counts as a restart.
    pub fn is_due(&mut self, is_node_gone: bool, now: Instant) -> bool {
        self.0.take_if(|_| !is_node_gone);
        is_node_gone && self.0.get_or_insert_with(|| Turns::new(now + FIRST_PAUSE)).take_turn(now)
    }
}

/// A pod that is given the Node's address when it starts, and keeps it.
pub struct AddressUser {
    pub uid: String,
    /// Otherwise it has the address in a variable.
    pub is_on_host_network: bool,
    /// As the cluster has it.
    pub pod_ip: Option<IpAddr>,
}

/// The restarts of pods whose address the device has lost, each by the pod's UID.
#[derive(Default)]
pub struct PodRestarts {
    /// No status shows a variable, so it counts as what the Node had when the pod was first seen or last restarted.
    variables: BTreeMap<String, IpAddr>,
    backoffs: BTreeMap<String, Turns>,
}

impl PodRestarts {
    /// Gives the UIDs of the pods to restart now. `node` are the Node's current addresses.
    pub fn due(
        &mut self,
        users: &[AddressUser],
        reported: Option<&Reported>,
        node: &[IpAddr],
        device: &DeviceIps,
        now: Instant,
    ) -> Vec<String> {
        let Some(&first) = node.first() else { return Vec::new() };
        self.variables.retain(|uid, _| users.iter().any(|user| user.uid == *uid));
        let mut earlier = std::mem::take(&mut self.backoffs);
        let mut due = Vec::new();
        for AddressUser { uid, is_on_host_network, pod_ip } in users {
            let variable = self.variables.entry(uid.clone()).or_insert(first);
            // Without local status, the cluster's copy would go on showing the old address after the restart.
            let own = reported.and_then(|reported| reported.get(uid).map_or(*pod_ip, Progress::pod_ip));
            let address = own.filter(|_| *is_on_host_network).unwrap_or(*variable);
            if node.contains(&address) || device.has(address) {
                continue;
            }
            let backoff = earlier.remove(uid).unwrap_or_else(|| Turns::new(now));
            if self.backoffs.entry(uid.clone()).or_insert(backoff).take_turn(now) {
                *variable = first;
                due.push(uid.clone());
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::host_api::Addresses;

    #[test]
    fn a_pod_is_restarted_only_if_its_address_has_left_the_device() {
        let [old, new] = ["10.0.0.1", "10.0.0.2"].map(|it| it.parse().unwrap());
        let user = |uid: &str| AddressUser { uid: uid.into(), is_on_host_network: uid == "host", pod_ip: Some(old) };
        let (users, mut restarts, start) = (["host", "variable"].map(user), PodRestarts::default(), Instant::now());
        let mut due = |node: IpAddr, own: &[IpAddr], pod_ip: IpAddr, after| {
            let device =
                DeviceIps::default().updated(Addresses { own: own.iter().copied().collect(), primary: vec![] });
            let reported = [("host".into(), Progress::default().patched(&json!({ "podIP": pod_ip })))].into();
            restarts.due(&users, Some(&reported), &[node], &device, start + after).join(" ")
        };
        assert_eq!(due(old, &[], old, Duration::ZERO), "");
        assert_eq!(due(new, &[old, new], old, Duration::ZERO), "");
        assert_eq!(due(new, &[new], old, Duration::ZERO), "host variable");
        assert_eq!(due(new, &[new], old, FIRST_PAUSE / 2), "");
        assert_eq!(due(new, &[new], old, FIRST_PAUSE * 2), "host");
        assert_eq!(due(new, &[new], new, LONGEST_PAUSE), "");
    }

    #[test]
    fn the_kubelet_is_restarted_ever_more_rarely_while_its_node_stays_gone() {
        let (mut restarts, start) = (KubeletRestarts::default(), Instant::now());
        let is_due = |second: &u64| restarts.is_due(*second != 200, start + Duration::from_secs(*second));
        assert_eq!(Vec::from_iter((0..250).filter(is_due)), [45, 90, 180, 246]);
    }
}
