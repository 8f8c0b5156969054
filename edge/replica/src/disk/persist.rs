//! Loads a catalog from the store, and writes the difference between two.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::Verb;
use prost::Message;

use crate::auth::{self, Caller, Token};
use crate::catalog::{Catalog, Grant, GrantKey, Mark, Subscription};
use crate::discovery::Discovery;
use crate::store::rows::{self, Definition, EntryKind, SubscriptionId};
use crate::store::{Result, Store};

/// Gives the catalog, and the subscriptions that are too damaged to be part of it.
pub fn load(store: &Store) -> Result<(Catalog, Vec<SubscriptionId>)> {
    let mut definitions = BTreeMap::new();
    for kind in [EntryKind::Definitions, EntryKind::View] {
        store.entries(kind, |name, definition: Definition| _ = definitions.insert(name.to_vec(), definition))?;
    }
    let (mut subscriptions, mut lost) = (BTreeMap::new(), Vec::new());
    for (id, head) in store.heads()? {
        let definition = definitions.remove(&id.to_be_bytes()[..]);
        match (head, definition.map(|it| (Scope::try_from(it.scope), it.kinds))) {
            (Some(head), Some((Ok(scope), kinds))) => {
                _ = subscriptions.insert(id, Arc::new(Subscription::new(id, scope, kinds, head)))
            }
            _ => lost.push(id),
        }
    }
    lost.extend(definitions.keys().filter_map(|name| Some(u64::from_be_bytes(*name.first_chunk()?))));

    let mut grants = BTreeMap::new();
    store.entries(EntryKind::Grants, |_, row: rows::Grant| {
        let caller = Caller::from_stored_name(&row.caller);
        let verbs = row.verbs.iter().filter_map(|&verb| Verb::try_from(verb).ok()).collect();
        if let Ok(scope) = Scope::try_from(row.scope) {
            grants
                .insert((caller, Arc::new(scope)), Grant { verbs, idle_hours: row.idle_hours, read: Mark::default() });
        }
    })?;
    let mut tokens = BTreeMap::new();
    store.entries(EntryKind::Tokens, |_, token: Token| _ = tokens.insert(auth::hash_of(&token.token), token))?;
    let mut issued = BTreeMap::new();
    store.entries(EntryKind::Issued, |name, reply| issued.extend(name.first_chunk().map(|name| (*name, reply))))?;
    let (grants, tokens, issued, discovery) =
        (grants.into(), tokens.into(), issued.into(), Discovery::load(store)?.into());
    Ok((Catalog { subscriptions, grants, tokens, issued, discovery, ..Catalog::default() }, lost))
}

/// Writes what differs between two catalogs, without a commit.
pub fn save(store: &Store, old: &Catalog, new: &Catalog) -> Result<()> {
    for id in old.subscriptions.keys().filter(|id| !new.subscriptions.contains_key(id)) {
        store.delete_subscription(*id)?;
    }
    for (id, subscription) in &new.subscriptions {
        let before = old.subscriptions.get(id);
        if before.is_none_or(|before| !Arc::ptr_eq(&before.kinds, &subscription.kinds)) {
            let definition = Definition { scope: (&*subscription.scope).into(), kinds: (*subscription.kinds).clone() };
            store.put_entry(EntryKind::defining(*id), &id.to_be_bytes(), &definition)?;
        }
        if before.is_none_or(|before| before.head != subscription.head) {
            store.put_head(*id, &subscription.head)?;
        }
    }
    save_entries(store, EntryKind::Grants, &old.grants, &new.grants, grant_row)?;
    save_entries(store, EntryKind::Issued, &old.issued, &new.issued, |hash, reply| (*hash, reply.clone()))?;
    save_entries(store, EntryKind::Tokens, &old.tokens, &new.tokens, |hash, token| (*hash, token.clone()))
}

/// Gives the name of a grant's entry in the store.
pub fn grant_name(key: &GrantKey) -> [u8; 32] {
    sha256(&key_row(key).encode_to_vec())
}

fn key_row((caller, scope): &GrantKey) -> rows::Grant {
    rows::Grant { caller: caller.stored_name(), scope: (&**scope).into(), ..rows::Grant::default() }
}

fn grant_row(key: &GrantKey, grant: &Grant) -> ([u8; 32], rows::Grant) {
    let verbs = grant.verbs.iter().map(|&verb| verb.into()).collect();
    (grant_name(key), rows::Grant { verbs, idle_hours: grant.idle_hours, ..key_row(key) })
}

fn save_entries<K: Ord, V: PartialEq, M: Message>(
    store: &Store,
    kind: EntryKind,
    old: &Arc<BTreeMap<K, V>>,
    new: &Arc<BTreeMap<K, V>>,
    row: impl Fn(&K, &V) -> ([u8; 32], M),
) -> Result<()> {
    if Arc::ptr_eq(old, new) {
        return Ok(());
    }
    for (key, value) in old.iter().filter(|(key, _)| !new.contains_key(key)) {
        store.delete_entry(kind, &row(key, value).0)?;
    }
    for (key, value) in new.iter().filter(|(key, value)| old.get(key) != Some(value)) {
        let (name, row) = row(key, value);
        store.put_entry(kind, &name, &row)?;
    }
    Ok(())
}
