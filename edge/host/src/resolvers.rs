//! Gives running pods the device's name servers when those change.
//!
//! A pod's `resolv.conf` is a copy from the time of its start. A device that boots before its router has none then.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
use holdfast_agent::host_api::Needs;
use holdfast_proto::api::json::scalar;
use holdfast_proto::api::node::is_dns_pod;
use rustix::process::{Pid, Signal, kill_process};

use super::places::{KUBELET_CONFIG, KUBELET_DROP_INS};
use super::runtime::{Containerd, Sandbox};
use super::{joined, system};

/// The kubelet gives a pod no more.
const MAX_SERVERS: usize = 3;

fn server_in(line: &str) -> Option<&str> {
    let mut words = line.split_whitespace();
    words.next().filter(|word| *word == "nameserver").and(words.next())
}

/// The file that the kubelet copies. `None` if `join` has not chosen it.
fn source() -> Option<String> {
    let mut settings = system::entries(KUBELET_DROP_INS.as_ref());
    settings.extend(["/etc/default/kubelet", "/etc/sysconfig/kubelet"].map(Into::into));
    let is_overridden =
        settings.iter().map(system::read).any(|it| it.contains("resolvConf") || it.contains("resolv-conf"));
    let path = scalar(system::read(KUBELET_CONFIG).as_bytes(), "resolvConf").unwrap_or("/etc/resolv.conf".into());
    (joined::is_joined() && !is_overridden).then_some(path)
}

/// A pod's file with the device's servers, and then its own. `None` if it has them, or if the device has none.
fn updated(of_pod: &str, of_device: &str, added: &[IpAddr]) -> Option<String> {
    let mut servers: Vec<String> = Vec::new();
    of_device.lines().find_map(server_in)?;
    for server in of_device.lines().filter_map(server_in).map(String::from).chain(added.iter().map(IpAddr::to_string)) {
        if !servers.contains(&server) && servers.len() < MAX_SERVERS {
            servers.push(server);
        }
    }
    if of_pod.lines().filter_map(server_in).eq(&servers) {
        return None;
    }
    let others = of_pod.lines().filter(|line| server_in(line).is_none()).map(|line| format!("{line}\n"));
    Some(servers.iter().map(|server| format!("nameserver {server}\n")).chain(others).collect())
}

/// Brings `resolv.conf` up to date in each running pod that uses the device's name servers.
pub async fn keep(containerd: &Containerd, needs: Option<Arc<Needs>>) -> anyhow::Result<()> {
    let Some((needs, source)) = needs.zip(source()) else { return Ok(()) };
    let of_device = system::read(source);
    let directory = containerd.settings().await?.root.join("sandboxes");
    for sandbox in containerd.sandboxes().await?.into_iter().filter(Sandbox::is_ready) {
        let Some(added) = needs.name_servers.get(&sandbox.metadata.uid) else { continue };
        let path = directory.join(&sandbox.id).join("resolv.conf");
        let of_pod = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let Some(text) = updated(&of_pod, &of_device, added) else { continue };
        // In place, since the file itself is mounted in the containers.
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        tracing::info!(pod = sandbox.metadata.name, "a pod has got the device's new name servers");
        if is_dns_pod(&sandbox.metadata.namespace, &sandbox.metadata.name) {
            reload_coredns(containerd, &sandbox).await?;
        }
    }
    Ok(())
}

/// It reads the file only with its configuration. Unlike a restart, a reload leaves no query unanswered.
async fn reload_coredns(containerd: &Containerd, sandbox: &Sandbox) -> anyhow::Result<()> {
    let containers = containerd.containers().await?.into_iter();
    for container in containers.filter(|it| it.sandbox_id == sandbox.id && it.is_running()) {
        let process = containerd.process_of(container.id).await?;
        kill_process(Pid::from_raw(process.max(0)).context("CoreDNS has ended")?, Signal::USR1)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_change_and_only_if_the_device_has_some() {
        let (of_pod, added) = ("search lan\nnameserver 127.0.0.53\n", ["127.0.0.53".parse().unwrap()]);
        let of_device = "# nameserver 10.0.0.9\r\nnameserver 10.0.0.1\r\nsearch other\r\n";
        let expected = "nameserver 10.0.0.1\nnameserver 127.0.0.53\nsearch lan\n";
        assert_eq!(updated(of_pod, of_device, &added).as_deref(), Some(expected));
        assert_eq!(updated(expected, of_device, &added), None);
        assert_eq!(updated(expected, "search lan\n", &added), None);
    }
}
