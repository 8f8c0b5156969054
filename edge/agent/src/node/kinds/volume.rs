//! A volume, and how a pod names another object.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde_json::Value;

from_json! {
    /// An object that a pod needs: a claim or a PersistentVolume with its spec, or a Secret or a ConfigMap with its
    /// keys.
    pub struct Dependency {
        pub spec: Volume,
        data: BTreeMap<String, IgnoredAny>,
        binary_data: BTreeMap<String, IgnoredAny>,
    }

    /// One of a pod's volumes, or the spec of a claim or a PersistentVolume.
    pub struct Volume {
        pub name: String,
        /// The PersistentVolume that a claim is bound to.
        pub volume_name: String,
        pub config_map: Option<Reference>,
        pub secret: Option<Reference>,
        pub projected: Projected,
        pub persistent_volume_claim: Option<Reference>,
        pub ephemeral: Option<IgnoredAny>,
        pub host_path: Option<HostPath>,
        pub image: Option<ImageVolume>,
        pub csi: Csi,
        /// The rest, such as `nfs` and `iscsi`.
        #[serde(flatten)]
        pub others: BTreeMap<String, Value>,
    }

    pub struct Projected {
        pub sources: Option<Vec<Source>>,
    }

    /// Where a variable, or a part of a projected volume, comes from.
    pub struct Source {
        #[serde(alias = "configMapRef", alias = "configMapKeyRef")]
        pub config_map: Option<Reference>,
        #[serde(alias = "secretRef", alias = "secretKeyRef")]
        pub secret: Option<Reference>,
        pub field_ref: FieldRef,
        pub service_account_token: Option<TokenSource>,
        pub pod_certificate: Option<IgnoredAny>,
    }

    /// Names a Secret, a ConfigMap or a claim.
    pub struct Reference {
        #[serde(alias = "secretName", alias = "claimName")]
        pub name: String,
        /// Only a PersistentVolume's has one.
        pub namespace: Option<String>,
        pub optional: bool,
        pub key: Option<String>,
        /// Each has only a `key`.
        pub items: Vec<Reference>,
    }

    pub struct FieldRef {
        pub field_path: String,
    }

    #[derive(Eq, PartialOrd, Ord)]
    pub struct TokenSource {
        pub audience: String,
        pub expiration_seconds: i64,
    }

    pub struct HostPath {
        pub path: PathBuf,
        pub r#type: String,
    }

    pub struct ImageVolume {
        pub reference: String,
        pub pull_policy: String,
    }

    pub struct Csi {
        pub driver: String,
        pub volume_handle: String,
        pub node_stage_secret_ref: Option<Reference>,
        pub node_publish_secret_ref: Option<Reference>,
    }
}

impl Dependency {
    /// Whether a Secret or a ConfigMap has this key.
    pub fn has_key(&self, key: &str) -> bool {
        self.data.contains_key(key) || self.binary_data.contains_key(key)
    }
}

impl Volume {
    /// Gives the parts of a projected volume, and none for any other.
    pub fn projections(&self) -> impl Iterator<Item = &Source> {
        self.projected.sources.iter().flatten()
    }

    /// Whether it is of one of these kinds, which have no field of their own here.
    pub fn is_any_of(&self, kinds: &[&str]) -> bool {
        kinds.iter().any(|kind| self.others.contains_key(*kind))
    }
}
