//! The parts that a catalog is made of.

use super::catalog::Catalog;
use super::disk::Disk;
use super::grants::{Grants, Refusal};
use super::rejections::Rejections;
use super::sync::Subscriptions;
use crate::auth::Caller;
use crate::store::{Result, Store};

pub struct Holdings {
    pub grants: Grants,
    pub subscriptions: Subscriptions,
    pub rejections: Rejections,
    pub disk: Disk,
}

impl Holdings {
    pub fn load(store: Store) -> Result<Self> {
        let (disk, catalog, last_id) = Disk::load(store)?;
        Ok(Self {
            grants: Grants::new(&catalog),
            subscriptions: Subscriptions::new(catalog.subscriptions, last_id),
            rejections: Rejections::default(),
            disk,
        })
    }

    /// As things are now, on disk or not.
    pub fn catalog(&self) -> Catalog {
        Catalog {
            subscriptions: self.subscriptions.all().clone(),
            grants: self.grants.all().clone(),
            tokens: self.grants.tokens.accepted(),
            issued: self.grants.tokens.issued(),
            discovery: self.disk.durable().discovery.clone(),
            fault: self.disk.fault(),
            rejections: self.rejections.recent(),
            holds: self.grants.holds(),
        }
    }

    /// The apiserver has refused a caller.
    pub fn heed(&mut self, refusal: &Refusal<'_>, now: u64) {
        // A node loses rights with each pod that ends, which is no news.
        if refusal.verb.is_some() || *refusal.caller != Caller::Kubelet {
            self.rejections.note(refusal.scope, refusal.why, now);
        }
        self.grants.heed(refusal);
    }

    pub fn erase(&mut self) -> Result<()> {
        self.grants.erase();
        self.subscriptions.erase();
        self.disk.erase()
    }
}
