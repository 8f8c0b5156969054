//! Withdrawals that the database could not take. Each has a marker, so that a restart brings no access back.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_proto::sync::digest::hash;
use holdfast_proto::wire::Verb;

use super::persist::grant_name;
use crate::catalog::{Catalog, GrantKey};

fn of_verb(key: &GrantKey, verb: Verb) -> u64 {
    hash(&[&grant_name(key)[..], &[verb as u8]].concat())
}

/// Gives the markers of the verbs and tokens that `durable` has and `current` does not.
pub fn between(durable: &Catalog, current: &Catalog) -> BTreeSet<u64> {
    let mut markers = BTreeSet::new();
    if !Arc::ptr_eq(&durable.grants, &current.grants) {
        for (key, grant) in durable.grants.iter() {
            let is_gone = |verb: &&Verb| current.grants.get(key).is_none_or(|now| !now.verbs.contains(verb));
            markers.extend(grant.verbs.iter().filter(is_gone).map(|&verb| of_verb(key, verb)));
        }
    }
    if !Arc::ptr_eq(&durable.tokens, &current.tokens) {
        markers.extend(durable.tokens.keys().filter(|it| !current.tokens.contains_key(*it)).map(|it| hash(it)));
    }
    if !Arc::ptr_eq(&durable.issued, &current.issued) {
        markers.extend(durable.issued.keys().filter(|it| !current.issued.contains_key(*it)).map(|it| hash(it)));
    }
    markers
}

/// Takes the verbs and tokens that have a marker out of the catalog.
pub fn apply(markers: &BTreeSet<u64>, catalog: &mut Catalog) {
    if markers.is_empty() {
        return;
    }
    for (key, grant) in Arc::make_mut(&mut catalog.grants) {
        grant.verbs.retain(|&verb| !markers.contains(&of_verb(key, verb)));
    }
    Arc::make_mut(&mut catalog.tokens).retain(|token, _| !markers.contains(&hash(token)));
    Arc::make_mut(&mut catalog.issued).retain(|request, _| !markers.contains(&hash(request)));
}
