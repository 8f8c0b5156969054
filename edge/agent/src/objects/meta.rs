//! What all kinds share.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use serde::{Deserialize, Serialize};

use super::Kind;
use super::protobuf::{Field, Layout};
use super::time::Time;

/// An object's metadata, without `managedFields` and `selfLink`.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub generate_name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(int64, tag = "7")]
    pub generation: i64,
    #[prost(message, tag = "8")]
    pub creation_timestamp: Option<Time>,
    #[prost(message, tag = "9")]
    pub deletion_timestamp: Option<Time>,
    #[prost(int64, optional, tag = "10")]
    pub deletion_grace_period_seconds: Option<i64>,
    #[prost(btree_map = "string, string", tag = "11")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "13")]
    pub owner_references: Vec<Owner>,
    #[prost(string, repeated, tag = "14")]
    pub finalizers: Vec<String>,
}

impl Metadata {
    /// Its fields that have a length and are no `String`. The last is `managedFields`, which is not read.
    pub const LAYOUT: Layout = &[
        (8, Field::Pair),
        (9, Field::Pair),
        (11, Field::Pair),
        (12, Field::Pair),
        (13, Field::Message(&[])),
        (17, Field::Bytes),
    ];

    /// Removes each owner that is listed again, as the apiserver does. Gives its warning, if there was one.
    pub fn remove_repeated_owners(&mut self) -> Option<String> {
        let mut seen = BTreeSet::new();
        let repeated: Vec<_> =
            self.owner_references.extract_if(.., |owner| !seen.insert(owner.encode_to_vec())).collect();
        let uids: Vec<_> = repeated.iter().take(10).map(|owner| format!("{:.64}", owner.uid)).collect();
        let warning = ".metadata.ownerReferences contains duplicate entries; API server dedups owner references in 1.20+, \
                       and may reject such requests as early as 1.24; please fix your requests; duplicate UID(s) observed:";
        (!uids.is_empty()).then(|| format!("{warning} {}", uids.join(", ")))
    }

    /// Takes what an update cannot change, and what it may leave out, from the object that it replaces.
    pub fn inherit(&mut self, old: &Self) {
        if self.uid.is_empty() {
            self.uid.clone_from(&old.uid);
        }
        self.generation = old.generation;
        self.creation_timestamp = old.creation_timestamp;
        self.deletion_timestamp = old.deletion_timestamp.or(self.deletion_timestamp);
        self.deletion_grace_period_seconds = self.deletion_grace_period_seconds.or(old.deletion_grace_period_seconds);
    }

    /// Clears what only the apiserver sets, as a create does.
    pub fn clear_system_fields(&mut self) {
        self.uid.clear();
        self.resource_version.clear();
        self.creation_timestamp = None;
        self.deletion_timestamp = None;
        self.deletion_grace_period_seconds = None;
    }

    /// Gives it a name, if it asks for one to be made.
    pub fn make_name(&mut self) {
        if self.name.is_empty() && !self.generate_name.is_empty() {
            let letter = || fastrand::choice(b"bcdfghjklmnpqrstvwxz2456789").map(|&byte| char::from(byte));
            self.name = self.generate_name.chars().take(58).chain(std::iter::from_fn(letter).take(5)).collect();
        }
    }
}

/// One of an object's `ownerReferences`.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub uid: String,
    #[prost(string, tag = "5")]
    pub api_version: String,
    #[prost(bool, optional, tag = "6")]
    pub controller: Option<bool>,
    #[prost(bool, optional, tag = "7")]
    pub block_owner_deletion: Option<bool>,
}

/// The body of a delete, as far as the edge goes by it.
#[derive(Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeleteOptions {
    #[prost(message, required, tag = "2")]
    pub preconditions: Preconditions,
    #[prost(string, repeated, tag = "5")]
    pub dry_run: Vec<String>,
}

impl Kind for DeleteOptions {
    /// It is part of every group.
    const API_VERSION: &str = "";
    const KIND: &str = "DeleteOptions";
    const LAYOUT: Layout = &[(2, Field::Message(&[]))];
}

/// What an object must have if it is to be deleted.
#[derive(Clone, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Preconditions {
    #[prost(string, optional, tag = "1")]
    pub uid: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub resource_version: Option<String>,
}
