//! The store, what of the catalog is on it, and whether it can be written.

mod persist;
mod withdrawals;

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::wire;

use super::catalog::Catalog;
use super::discovery::Discovery;
use crate::store::rows::{EntryKind, SubscriptionId};
use crate::store::{Error, Result, Store};

const MAX_OPENAPI_BYTES: u32 = 64 << 20;
/// A scrub that fails may have written much in vain.
const SCRUB_RETRY: Duration = Duration::from_secs(60);

/// The store, with the catalog of its last commit and its fault, if it has one.
pub struct Disk {
    store: Store,
    /// As of the last commit.
    durable: Catalog,
    /// Why the store cannot be written. Nothing but [`Disk::recover`] tries to, for as long as this is set.
    fault: Option<Arc<str>>,
    /// Only a new file can end the fault.
    is_corrupt: bool,
    /// The cloud sends each change of discovery once, so it is kept until a commit succeeds.
    unsaved_discovery: Option<wire::Discovery>,
    next_scrub_in: Duration,
}

impl Disk {
    /// Loads the store, and drops what is damaged. Also gives the catalog to start with, and the highest number that a
    /// subscription has had.
    pub fn load(mut store: Store) -> Result<(Self, Catalog, SubscriptionId)> {
        let (durable, lost) = match persist::load(&store) {
            Err(error @ (Error::Corrupt(_) | Error::Damaged(_))) => {
                tracing::error!(%error, "starting with an empty store");
                store.recreate()?;
                Default::default()
            }
            loaded => loaded?,
        };
        let last_id = durable.subscriptions.keys().chain(&lost).max().copied().unwrap_or_default();
        if !lost.is_empty() {
            tracing::error!(count = lost.len(), "the store is damaged: subscriptions must be fetched again");
            let deleted = lost.iter().try_for_each(|&id| store.delete_subscription(id));
            if deleted.and_then(|()| store.commit()).is_err() {
                store.rollback();
            }
        }
        let mut catalog = durable.clone();
        withdrawals::apply(store.withdrawn.get(), &mut catalog);
        let disk = Self {
            store,
            durable,
            fault: None,
            is_corrupt: false,
            unsaved_discovery: None,
            next_scrub_in: Duration::ZERO,
        };
        Ok((disk, catalog, last_id))
    }

    /// Gives the store. What is written to it becomes durable with the next [`Disk::save`].
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Gives the catalog as of the last commit.
    pub fn durable(&self) -> &Catalog {
        &self.durable
    }

    /// Gives the reason why the store cannot be written, if it cannot.
    pub fn fault(&self) -> Option<Arc<str>> {
        self.fault.clone()
    }

    /// Whether the store has no fault.
    pub fn is_writable(&self) -> bool {
        self.fault.is_none()
    }

    /// Whether only a new file can end the fault.
    pub fn is_corrupt(&self) -> bool {
        self.is_corrupt
    }

    /// Keeps an update of discovery for the next commit.
    pub fn note_discovery(&mut self, mut update: wire::Discovery) {
        // Without names it only says that ours is current.
        if !update.names.is_empty() {
            for (name, reply) in self.unsaved_discovery.take().unwrap_or_default().changed {
                update.changed.entry(name).or_insert(reply);
            }
            self.unsaved_discovery = Some(update);
        }
    }

    /// Stores an OpenAPI document if the store can be written. The oldest ones make room for it.
    pub fn keep_openapi(&self, name: &str, reply: &wire::Reply) -> Result<()> {
        if !self.is_writable() {
            return Ok(());
        }
        self.store.put_entry(EntryKind::OpenApi, name.as_bytes(), reply)?;
        self.store.limit_entries(EntryKind::OpenApi, MAX_OPENAPI_BYTES)
    }

    /// Commits the catalog, and all that has been written since the last commit.
    pub fn save(&mut self, catalog: Catalog) -> Result<()> {
        if self.is_writable() { self.commit(catalog) } else { Ok(()) }
    }

    fn commit(&mut self, mut catalog: Catalog) -> Result<()> {
        if let Some(update) = &self.unsaved_discovery {
            catalog.discovery = Discovery::store(&self.store, update)?.into();
        }
        persist::save(&self.store, &self.durable, &catalog)?;
        self.store.commit()?;
        (self.durable, self.unsaved_discovery) = (catalog, None);
        Ok(())
    }

    /// Erases the traces of what has been deleted. To be called after a save, when `elapsed` has passed since the last
    /// call.
    pub fn scrub(&mut self, elapsed: Duration) {
        self.next_scrub_in = self.next_scrub_in.saturating_sub(elapsed);
        if self.is_writable()
            && self.next_scrub_in.is_zero()
            && let Err(error) = self.store.scrub()
        {
            tracing::warn!(%error, "traces of deleted objects stay in the store for now");
            self.next_scrub_in = SCRUB_RETRY;
        }
    }

    /// Records the access that is gone from `current` and still in the database, so that no restart brings it back.
    pub fn mark_withdrawals(&mut self, current: &Catalog) -> std::io::Result<()> {
        let markers = withdrawals::between(&self.durable, current);
        // Old markers that cannot be removed only withhold access until it is checked again.
        self.store.withdrawn.set(&markers).or_else(|error| if markers.is_empty() { Ok(()) } else { Err(error) })
    }

    /// Rolls back, and notes the error as the fault. All that was written since the last commit is lost.
    pub fn fail(&mut self, error: &Error) {
        self.store.rollback();
        self.is_corrupt |= matches!(error, Error::Corrupt(_));
        self.fault = Some(error.to_string().into());
    }

    /// Ends the fault if `catalog` can be committed.
    pub fn recover(&mut self, catalog: Catalog) -> Result<()> {
        self.store.probe()?;
        self.commit(catalog)?;
        self.fault = None;
        tracing::info!("the store can be written again");
        Ok(())
    }

    /// Replaces a corrupt file. What can be read of discovery is carried over.
    pub fn rebuild(&mut self) -> Result<()> {
        let mut documents = wire::Discovery::default();
        let _ = self.store.entries(EntryKind::Discovery, |name, reply| {
            documents.changed.insert(String::from_utf8_lossy(name).into(), reply);
        });
        documents.names = documents.changed.keys().cloned().collect();
        self.unsaved_discovery.get_or_insert(documents);
        self.recreate()
    }

    /// Replaces the store with an empty one. On a full disk, deleting the file works where deleting rows does not.
    pub fn erase(&mut self) -> Result<()> {
        self.unsaved_discovery = None;
        self.recreate()
    }

    fn recreate(&mut self) -> Result<()> {
        self.durable = Catalog::default();
        let recreated = self.store.recreate();
        self.is_corrupt = recreated.is_err();
        recreated
    }
}
