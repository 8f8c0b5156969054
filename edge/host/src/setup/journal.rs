//! How the device was before `join` changed it. Each entry is on disk before its change is made.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::plan::Plan;
use crate::places::*;
use crate::pod_network;
use crate::runtime::Containerd;
use crate::system::{self, Unit};

/// `systemctl enable` makes its links here.
const ENABLED_UNITS: &str = "/etc/systemd/system/multi-user.target.wants";
/// What a kubelet makes there. Anything else, such as a registry's credentials, is the owner's.
const KUBELET_STATE: &str = "pods pki plugins plugins_registry pod-resources device-plugins checkpoints image_manager \
    cpu_manager_state memory_manager_state dra_manager_state allocated_pods_state actuated_pods_state";
/// The kubelet and the runtime fill these too.
const KUBELET_TREES: [&str; 3] = ["/var/log/pods", "/var/log/containers", "/run/holdfast-pods"];
const KUBELET_DIRECTORIES: [&str; 3] =
    [KUBELET_DROP_INS, pod_network::RESULTS, "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"];
/// The kubelet makes it, if its cgroup driver is systemd.
const PODS_SLICE: &str = "kubepods.slice";

/// The record of how the device was, by which `reset` goes. This is a file format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Journal {
    pub node_name: String,
    /// Whether the last `join` came to its end.
    pub is_finished: bool,
    /// An edge that was there before keeps its key and its store.
    pub owns_data: bool,
    /// Each with what was in its place.
    pub files: BTreeMap<PathBuf, Option<Earlier>>,
    /// Those that were not there. They are removed if they are empty.
    pub directories: BTreeSet<PathBuf>,
    /// Each with the entries that it had, if it was there. All else in it is removed.
    pub trees: BTreeMap<PathBuf, Option<Vec<PathBuf>>>,
    /// Each with whether it ran.
    pub units: BTreeMap<String, bool>,
    pub node: Option<EarlierNode>,
    /// What `join` has made of containerd's configuration. If that has changed since, it is the owner's again.
    pub runtime_config: Option<String>,
    /// The same for each `hosts.toml`.
    pub registry_hosts: BTreeMap<PathBuf, String>,
}

/// What was at a path before `join` wrote there.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Earlier {
    File { content: String, mode: u32 },
    Link(PathBuf),
}

/// What a device had before `join` made it a node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EarlierNode {
    pub had_address: bool,
    /// containerd's pods.
    pub sandboxes: BTreeSet<String>,
    /// The entries of [`KUBELET_ROOT`]. `None` in a journal from before they were noted.
    pub kubelet_files: Option<Vec<PathBuf>>,
}

/// Whether `lo` has the address at which pods reach the edge.
pub fn has_address() -> bool {
    system::ask(&["ip", "-oneline", "address", "show", "dev", "lo"]).contains(&format!(" {ADDRESS}/32 "))
}

fn earlier(path: &Path) -> anyhow::Result<Option<Earlier>> {
    let read = || {
        let metadata = path.symlink_metadata()?;
        if metadata.is_symlink() {
            return path.read_link().map(Earlier::Link);
        }
        Ok(Earlier::File { content: fs::read_to_string(path)?, mode: metadata.permissions().mode() & 0o777 })
    };
    match read() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot keep a copy of {}", path.display())),
    }
}

impl Journal {
    /// Reads the journal, or gives `None` if there is none.
    pub fn load() -> anyhow::Result<Option<Self>> {
        let Some(Earlier::File { content, .. }) = earlier(JOURNAL.as_ref())? else { return Ok(None) };
        serde_json::from_str(&content)
            .with_context(|| format!("{JOURNAL} is damaged; remove it, and then by hand what `join` made"))
    }

    /// Writes the journal, and waits for the disk.
    pub fn save(&self) -> anyhow::Result<()> {
        system::write(JOURNAL.as_ref(), &serde_json::to_vec_pretty(self)?, 0o600)
    }

    /// Removes the journal's file, if there is one.
    pub fn remove() -> anyhow::Result<()> {
        system::remove(JOURNAL.as_ref())
    }

    /// Notes what the plan touches, unless an earlier run has.
    pub async fn open(&mut self, node_name: &str, plan: &Plan, has_key: bool) -> anyhow::Result<()> {
        (self.node_name, self.is_finished) = (node_name.into(), false);
        let network = plan.node.as_ref().and_then(|node| node.network.as_ref()).map(|network| &*network.path);
        let program = Some(Path::new(PROGRAM)).filter(|path| plan.program.is_some() && !path.exists());
        let links: Vec<_> = plan.units.iter().map(|unit| Path::new(ENABLED_UNITS).join(unit)).collect();
        let files =
            plan.files.iter().chain(plan.runtime_config()).map(|file| &file.path).chain(&links).map(PathBuf::as_path);
        for path in files.chain(network).chain(program) {
            if !self.files.contains_key(path) {
                self.files.insert(path.into(), earlier(path)?);
                self.note_directories(path.parent().unwrap_or(path));
            }
        }
        if let Some(file) = plan.runtime_config() {
            // A file that its owner has changed since an earlier `join` stays the owner's.
            if self.runtime_config.as_ref().is_none_or(|written| *written == system::read(&file.path)) {
                self.runtime_config = Some(file.content.clone());
            }
        }
        for file in plan.files.iter().filter(|file| file.is_for_registry()) {
            self.registry_hosts.entry(file.path.clone()).or_insert_with(|| file.content.clone());
        }
        self.owns_data |= !has_key;
        self.note_directories(PRIVATE_DATA_DIR.as_ref());
        for unit in plan.units.iter().copied().chain(plan.node.as_ref().map(|_| PODS_SLICE)) {
            self.units.entry(unit.into()).or_insert_with(|| Unit::state(unit).active);
        }
        if plan.node.is_some() && self.node.is_none() {
            KUBELET_STATE.split(' ').for_each(|name| self.note_tree(&Path::new(KUBELET_ROOT).join(name)));
            KUBELET_TREES.iter().for_each(|path| self.note_tree(path.as_ref()));
            KUBELET_DIRECTORIES.iter().for_each(|path| self.note_directories(path.as_ref()));
            self.node = Some(EarlierNode {
                had_address: has_address(),
                sandboxes: Containerd::default().sandbox_ids().await?,
                kubelet_files: Some(system::entries(KUBELET_ROOT.as_ref())),
            });
        }
        self.save()
    }

    fn note_directories(&mut self, innermost: &Path) {
        self.directories.extend(innermost.ancestors().take_while(|path| !system::exists(path)).map(PathBuf::from));
    }

    fn note_tree(&mut self, path: &Path) {
        self.trees.entry(path.into()).or_insert_with(|| system::exists(path).then(|| system::entries(path)));
        self.note_directories(path.parent().unwrap_or(path));
    }
}
