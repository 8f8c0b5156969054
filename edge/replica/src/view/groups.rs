//! Which of the source's objects are derived together, and what a change of them means for the view.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::Version;
use holdfast_proto::api::object::{Partial, Record};

use super::derivation::{Derivation, Derived, Group, Object};
use super::history::{Update, Wanted};
use crate::store::rows::{Revision, VIEW};
use crate::store::{Error, Result, Store};

type Key = Vec<u8>;
/// What the source has under some keys.
pub type Changes = BTreeMap<Key, Option<Revision>>;

#[derive(Default)]
struct Members {
    /// As of the last change that was taken in, which the source may have passed.
    of_source: BTreeMap<Key, Revision>,
    /// Those that only the view has.
    added: BTreeSet<Key>,
}

/// The members of each group.
#[derive(Default)]
pub struct Groups(BTreeMap<Group, Members>);

/// Reads the JSON of a revision.
pub fn json(store: &Store, key: &[u8], revision: &Revision) -> Result<Vec<u8>> {
    Ok(Record::split(&store.record(key, revision)?)?.json.into())
}

fn version_of(json: &[u8]) -> Result<Version> {
    let Partial { metadata } = serde_json::from_slice(json).map_err(holdfast_proto::Malformed::from)?;
    Ok(metadata.version()?)
}

impl Groups {
    /// Gives the source's objects that are in any group.
    pub fn members(&self) -> Changes {
        let all = self.0.values().flat_map(|members| &members.of_source);
        all.map(|(key, revision)| (key.clone(), Some(*revision))).collect()
    }

    /// Gives what the view is to have under each key that the changes may affect, in the order for watchers: by the
    /// cluster's versions as far as a group allows, and deletions last.
    pub fn take_in(
        &mut self,
        changes: Changes,
        derivation: Option<&dyn Derivation>,
        store: &Store,
    ) -> Result<Vec<Update>> {
        let (mut touched, mut gone, mut updates) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for (key, revision) in changes {
            touched.extend(self.remove(&key));
            let Some(revision) = revision else {
                gone.insert(key);
                continue;
            };
            let json = json(store, &key, &revision)?;
            match derivation.and_then(|derivation| derivation.group_of(&json)) {
                Some(group) => {
                    self.0.entry(group.clone()).or_default().of_source.insert(key, revision);
                    touched.insert(group);
                }
                None => {
                    let version = version_of(&json)?;
                    updates.push((version, Update { key, wanted: Wanted::Clusters(revision) }));
                }
            }
        }
        for group in touched {
            let Some(mut members) = self.0.remove(&group) else { continue };
            gone.append(&mut members.added);
            if let Some(derivation) = derivation.filter(|_| !members.of_source.is_empty()) {
                updates.extend(members.derive(&group, derivation, store)?);
                self.0.insert(group, members);
            }
        }
        updates.sort_by_key(|(place, _)| *place);
        for (_, update) in &updates {
            gone.remove(&update.key);
        }
        let deletions = gone.into_iter().map(|key| Update { key, wanted: Wanted::Nothing });
        Ok(updates.into_iter().map(|(_, update)| update).chain(deletions).collect())
    }

    /// Gives the group that it was in.
    fn remove(&mut self, key: &[u8]) -> Option<Group> {
        self.0.iter_mut().find_map(|(group, members)| members.of_source.remove(key).map(|_| group.clone()))
    }
}

impl Members {
    /// Each update comes with the cluster's version that it must not be told before.
    fn derive(&mut self, group: &Group, derivation: &dyn Derivation, store: &Store) -> Result<Vec<(Version, Update)>> {
        let mut texts = BTreeMap::new();
        for (key, revision) in &self.of_source {
            let name = str::from_utf8(key).map_err(|_| Error::Damaged("a key is no text"))?;
            texts.insert(name, json(store, key, revision)?);
        }
        let objects: Vec<_> = texts.iter().map(|(key, json)| Object { key, json }).collect();
        let mut ranked = Vec::new();
        for derived in derivation.derive(group, &objects) {
            let key = derived.key.as_bytes();
            let before = store.current(VIEW, key)?.map(|shown| json(store, key, &shown)).transpose()?;
            let own = derived.record.as_deref().map(Record::split).transpose()?.map(|record| record.json);
            let after = own.or(texts.get(&*derived.key).map(Vec::as_slice));
            ranked.push((derivation.rank(&before.unwrap_or_default(), after.unwrap_or_default()), derived));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let (mut place, mut updates) = (0, Vec::new());
        for (_, Derived { key, record }) in ranked {
            let clusters = texts.get(&*key).map(|json| version_of(json)).transpose()?;
            let key = key.into_bytes();
            let wanted = match (record, self.of_source.get(&key)) {
                (Some(record), _) => Wanted::Own(record),
                (None, Some(&revision)) => Wanted::Clusters(revision),
                (None, None) => continue,
            };
            match clusters {
                Some(version) => place = place.max(version),
                None => _ = self.added.insert(key.clone()),
            }
            updates.push((place, Update { key, wanted }));
        }
        Ok(updates)
    }
}
