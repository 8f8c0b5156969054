//! The local leases as they are, and their last changes. Their versions are the edge's own, and count its writes.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use holdfast_proto::Version;
use holdfast_proto::api::json;
use holdfast_proto::api::object::Header;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::{Details, FieldCause, Status};
use holdfast_replica::reading::read::Freshness;

use crate::ledger::{Entry, LedgerState};

/// The keys of the entries. A lease's is followed by `namespace/name`, and has its JSON. This is a file format.
const LEASE: &str = "lease/";
const VERSION: &str = "version";

const MAX_CHANGES: usize = 1024;
const MAX_CHANGE_BYTES: usize = 256 << 10;

struct Change {
    version: Version,
    key: String,
    old: Option<Bytes>,
    new: Option<Bytes>,
}

impl Change {
    fn bytes(&self) -> usize {
        self.old.as_ref().map_or(0, Bytes::len)
    }
}

/// What a watch is told, with the lease's JSON.
#[derive(Debug, PartialEq)]
pub enum Notice {
    Added(Bytes),
    Modified(Bytes),
    Deleted(Bytes),
}

/// The state of the ledger of local leases.
pub struct LeaseStorage {
    /// By `namespace/name`.
    leases: BTreeMap<String, Bytes>,
    version: Version,
    /// They do not outlast a restart.
    changes: VecDeque<Change>,
    /// Of the old leases in those.
    change_bytes: usize,
}

impl Default for LeaseStorage {
    fn default() -> Self {
        // To a client, the version 0 means any.
        Self { leases: BTreeMap::new(), version: 1, changes: VecDeque::new(), change_bytes: 0 }
    }
}

impl LedgerState for LeaseStorage {
    const FILE: &str = "local-leases.db";
    const ROOM: usize = 2 << 20;

    fn enter(&mut self, Entry { key, value: new }: Entry) {
        let Some(key) = key.strip_prefix(LEASE) else {
            self.version = new.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or(self.version);
            return;
        };
        let old = match &new {
            Some(json) => self.leases.insert(key.into(), json.clone()),
            None => self.leases.remove(key),
        };
        let change = Change { version: self.version, key: key.into(), old, new };
        self.change_bytes += change.bytes();
        self.changes.push_back(change);
        while self.changes.len() > MAX_CHANGES || self.change_bytes > MAX_CHANGE_BYTES {
            self.change_bytes -= self.changes.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }

    fn loaded(&mut self) {
        // Damage may have taken the version's own entry.
        let versions = self.leases.values().filter_map(|it| json::scalar(it, "metadata.resourceVersion")?.parse().ok());
        self.version = versions.fold(self.version, Version::max);
        (self.changes, self.change_bytes) = Default::default();
    }
}

fn is_in(scope: &Scope, json: &[u8]) -> bool {
    Header::parse(&scope.resource, json).is_ok_and(|header| scope.matches(&header))
}

impl LeaseStorage {
    /// Gives the version of the last write.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Gives the JSON of each lease, by `namespace/name`.
    pub fn all(&self) -> &BTreeMap<String, Bytes> {
        &self.leases
    }

    /// Gives the entries that make `version` the one in which the lease under `key` becomes `json`.
    pub fn entries(version: Version, key: &str, json: Option<Bytes>) -> [Entry; 2] {
        [Entry::set(VERSION, version.to_string()), Entry { key: format!("{LEASE}{key}"), value: json }]
    }

    /// Gives the version at which a read is answered.
    pub fn version_for(&self, freshness: Freshness) -> Result<Version, Status> {
        match freshness {
            Freshness::AtLeast(asked) | Freshness::Exact(asked) if asked > self.version => Err(self.too_large(asked)),
            Freshness::Newest | Freshness::AtLeast(_) => Ok(self.version),
            Freshness::Exact(at) | Freshness::Page(at) | Freshness::Resume(at) => self.after(at).map(|_| at),
        }
    }

    fn too_large(&self, asked: Version) -> Status {
        let (reason, message) = ("ResourceVersionTooLarge".into(), "Too large resource version".into());
        let details =
            Details { causes: vec![FieldCause { reason, message, field: String::new() }], ..Details::default() };
        let message = format!("Timeout: Too large resource version: {asked}, current: {}", self.version);
        Status::new(504, "Timeout", message).with_details(details)
    }

    /// A version that has not been reached is one of the cluster's, from before the lease was local.
    fn after(&self, version: Version) -> Result<impl DoubleEndedIterator<Item = &Change>, Status> {
        let oldest = self.changes.front().map_or(self.version, |change| change.version - 1);
        if !(oldest..=self.version).contains(&version) {
            return Err(Status::expired(format!("too old resource version: {version} ({oldest})")));
        }
        Ok(self.changes.iter().filter(move |change| change.version > version))
    }

    /// Gives the leases of a scope by key, as they were at `version`.
    pub fn list(&self, scope: &Scope, version: Version) -> Result<Vec<(String, Bytes)>, Status> {
        let range = scope.key_range(true);
        let mut leases: BTreeMap<_, _> = self.leases.range(range).map(|(key, json)| (key, Some(json))).collect();
        leases.extend(self.after(version)?.rev().map(|change| (&change.key, change.old.as_ref())));
        let selected = leases.into_iter().filter_map(|(key, json)| Some((key, json.filter(|it| is_in(scope, it))?)));
        Ok(selected.map(|(key, json)| (key.clone(), json.clone())).collect())
    }

    /// Gives what has happened in the scope after `version`.
    pub fn since(&self, scope: &Scope, version: Version) -> Result<Vec<Notice>, Status> {
        let notice = |change: &Change| match [&change.old, &change.new]
            .map(|it| it.clone().filter(|it| is_in(scope, it)))
        {
            [None, new] => new.map(Notice::Added),
            [Some(_), Some(new)] => Some(Notice::Modified(new)),
            // As at the apiserver: the last state that was in the scope, at the version at which it left.
            [Some(old), None] => {
                let version = json::quote(&change.version.to_string());
                json::replace(&old, "metadata.resourceVersion", version.as_bytes()).map(|it| Notice::Deleted(it.into()))
            }
        };
        Ok(self.after(version)?.filter_map(notice).collect())
    }
}
