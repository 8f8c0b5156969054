//! The parts that a catalog is made of.

use super::catalog::Catalog;
use super::disk::Disk;
use super::grants::{Grants, Refusal};
use super::rejections::Rejections;
use super::sync::Subscriptions;
use crate::auth::Caller;
use crate::store::{Result, Store};

/// The grants, subscriptions and rejections, with the disk that they are saved to.
pub struct Holdings {
    pub grants: Grants,
    pub subscriptions: Subscriptions,
    pub rejections: Rejections,
    pub disk: Disk,
}

impl Holdings {
    /// Loads all parts from the store.
    pub fn load(store: Store) -> Result<Self> {
        let (disk, catalog, last_id) = Disk::load(store)?;
        Ok(Self {
            grants: Grants::new(&catalog),
            subscriptions: Subscriptions::new(catalog.subscriptions, last_id),
            rejections: Rejections::default(),
            disk,
        })
    }

    /// Gives the catalog as things are now, on disk or not.
    pub fn catalog(&self) -> Catalog {
        Catalog {
            subscriptions: self.subscriptions.all().clone(),
            grants: self.grants.all().clone(),
            tokens: self.grants.tokens.accepted(),
            issued: self.grants.tokens.issued(),
            held_pods: self.grants.tokens.held_pods(),
            discovery: self.disk.durable().discovery.clone(),
            fault: self.disk.fault(),
            rejections: self.rejections.recent(),
            holds: self.grants.holds(),
        }
    }

    /// Acts on the apiserver's refusal of a caller, and notes it for people to read.
    pub fn heed(&mut self, refusal: &Refusal<'_>, now: u64) {
        // A node loses rights with each pod that ends, which is no news.
        if refusal.verb.is_some() || *refusal.caller != Caller::Kubelet {
            self.rejections.note(refusal.scope, refusal.why, now);
        }
        self.grants.heed(refusal);
    }

    /// Forgets all grants, tokens and subscriptions, and empties the store.
    pub fn erase(&mut self) -> Result<()> {
        self.grants.erase();
        self.subscriptions.erase();
        self.disk.erase()
    }
}
