//! Finds the facts for the agent's verdict on a reboot that only root can see.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use holdfast_agent::host_api::{Findings, Inspection};
use parking_lot::Mutex;

use super::places::{KUBELET_ROOT, KUBELET_UNIT};
use super::pod_network::{Network, installed_plugins};
use super::registry_hosts::Hosts;
use super::runtime::{Containerd, Settings};
use super::system::{self, blocking};
use super::{disk, firewall, joined};

/// What the helper has last failed to do, each with the cause.
pub type Failures = Arc<Mutex<BTreeMap<&'static str, String>>>;

/// The part of the helper that answers `Request::Inspect`.
pub struct Inspector {
    failures: Failures,
    containerd: Containerd,
    data_dir: PathBuf,
    /// The ids of the images that are known to be on the disk, and not only in its cache.
    synced: Mutex<BTreeSet<String>>,
}

impl Inspector {
    /// Makes an inspector that reports `failures` among its faults.
    pub fn new(containerd: Containerd, data_dir: PathBuf, failures: Failures) -> Self {
        Self { failures, containerd, data_dir, synced: Mutex::default() }
    }

    /// Finds what is missing, what runs, and what would keep pods down after a boot. It also syncs the images that it
    /// finds to the disk.
    pub async fn inspect(&self, Inspection { images, mut paths, mirror }: Inspection) -> anyhow::Result<Findings> {
        let mut findings = Findings::default();
        let settings = self.containerd.settings().await.context("containerd does not answer")?;
        findings.faults.extend(
            self.failures.lock().iter().map(|(what, why)| format!("the root helper cannot {what} ({why:.200})")),
        );
        let hosts = Hosts::of(&settings);
        let is_mirrored = |name: &&String| mirror.is_some_and(|mirror| hosts.lead_to(mirror, name));
        findings.mirrored_images.extend(images.iter().filter(is_mirrored).cloned());
        let mut ids = BTreeSet::new();
        for name in images {
            // It fails for a name that no image can have.
            match self.containerd.image_id(&name).await.ok().flatten() {
                Some(id) => ids.insert(id),
                None => findings.missing_images.insert(name),
            };
        }
        findings.image_ids.clone_from(&ids);
        match self.sandbox_image(&settings).await? {
            Some(id) => _ = ids.insert(id),
            None => findings.faults.push("containerd's pause image is not on this device".into()),
        }
        let image_directory = self.containerd.image_directory().await?;
        self.sync(ids, image_directory.clone()).await?;
        findings.running = self.containerd.running().await?;

        let directories = [image_directory, KUBELET_ROOT.into(), self.data_dir.clone()];
        Ok(blocking(move || {
            paths.retain(|path| !path.exists());
            findings.missing_paths = paths;
            findings.disk = directories.iter().flat_map(|it| disk::usage(it)).rev().max_by_key(|it| it.used_percent);
            findings.faults.extend([network_fault(&settings), kubelet_fault()].into_iter().flatten());
            findings
        })
        .await)
    }

    async fn sandbox_image(&self, settings: &Settings) -> anyhow::Result<Option<String>> {
        match &settings.sandbox_image {
            Some(name) => self.containerd.image_id(name).await,
            None => Ok(self.containerd.images().await?.into_iter().find(|it| it.is_pinned).map(|it| it.id)),
        }
    }

    async fn sync(&self, ids: BTreeSet<String>, directory: PathBuf) -> anyhow::Result<()> {
        if !ids.is_subset(&self.synced.lock()) {
            blocking(move || disk::sync(&directory)).await?;
            *self.synced.lock() = ids;
        }
        Ok(())
    }
}

fn network_fault(settings: &Settings) -> Option<String> {
    let Some(network) = Network::all(settings).next() else {
        return Some(format!("there is no pod network in {}", settings.network_directory.display()));
    };
    let path = network.path.display();
    if let Some(defect) = network.defect(&installed_plugins(settings)) {
        return Some(format!("the pod network {path} {defect}"));
    }
    if let Some(plugin) = network.unknown_plugin() {
        return Some(format!("the pod network {path} has the plugin {plugin}, which may need the cluster"));
    }
    firewall::obstacle(Some(&network))
}

/// The kubelet's unit starts all the others. Of a node that was set up by hand nothing is known.
fn kubelet_fault() -> Option<String> {
    let ask = || system::ask(&["systemctl", "show", "--property=ActiveState,UnitFileState", KUBELET_UNIT]);
    let properties = joined::is_joined().then(ask)?;
    let has = |property| properties.lines().any(|line| line == property);
    if !has("UnitFileState=enabled") {
        return Some(format!("{KUBELET_UNIT} is not enabled"));
    }
    (!has("ActiveState=active")).then(|| "the kubelet does not run".into())
}
