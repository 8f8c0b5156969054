//! What the hub has last said of this node's site. It holds offline too, so it is a file.

use std::collections::BTreeSet;

use holdfast_proto::wire;
use serde::{Deserialize, Serialize};

use crate::data_dir::DataDir;

const FILE: &str = "site.json";

/// This node's site. The default is that of a hub without sites. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Site {
    pub name: String,
    pub nodes: BTreeSet<String>,
    /// False if the hub gives every site all endpoints.
    pub keeps_traffic: bool,
    /// As `NAMESPACE/NAME`, the Services for which it does so all the same.
    pub open_services: BTreeSet<String>,
    /// There is another site.
    pub has_neighbours: bool,
}

impl Site {
    /// Reads the file. If it is missing or damaged, the hub tells the node again.
    pub fn load(data: &DataDir) -> Self {
        data.read(FILE).ok().flatten().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    /// Writes the file, and waits for the disk. The default needs none.
    pub fn save(&self, data: &DataDir) -> anyhow::Result<()> {
        if *self == Self::default() {
            Self::erase(data);
            return Ok(());
        }
        data.write(FILE, &serde_json::to_vec(self)?)
    }

    /// Removes the file.
    pub fn erase(data: &DataDir) {
        data.erase(FILE);
    }

    /// Gives the site as the hub now describes it.
    pub fn updated(&self, told: &wire::Site) -> Self {
        Self {
            name: told.name.clone(),
            nodes: told.nodes.iter().cloned().collect(),
            keeps_traffic: told.keeps_traffic,
            open_services: told.open_services.iter().cloned().collect(),
            has_neighbours: told.has_neighbours,
        }
    }

    /// Whether this site's endpoints come first for the Service with this key.
    pub fn comes_first_for(&self, service: &str) -> bool {
        self.keeps_traffic && !self.open_services.contains(service)
    }

    /// Whether the cluster's own slices would lead this node's traffic astray.
    pub fn needs_view(&self) -> bool {
        self.keeps_traffic && self.has_neighbours
    }
}
