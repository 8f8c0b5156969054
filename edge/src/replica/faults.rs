//! What the engine does when the store cannot be written, and how it gets out of that.

use std::sync::Arc;

use holdfast_proto::wire;

use super::catalog::{Catalog, FeedState};
use super::disk::withdrawals;
use super::engine::Engine;
use super::input::Outcome;
use crate::store;
use crate::store::rows::EntryKind;

impl Engine {
    /// Goes back to the objects that are on disk. Grants stay as they are: a withdrawal must hold even so.
    pub(super) fn fail(&mut self, error: &store::Error) {
        self.store.rollback();
        if self.published.borrow().fault.is_none() && self.catalog.fault.is_none() {
            tracing::error!(%error, "cannot write the store; reads are forwarded while the link is up");
        }
        self.corrupt |= matches!(error, store::Error::Corrupt(_));
        self.catalog.fault = Some(error.to_string().into());
        self.catalog.subscriptions = self.durable.subscriptions.clone();
        self.catalog.discovery = self.durable.discovery.clone();
        self.cancel_where(|application| application.follows);
        let ids: Vec<_> = self.catalog.subscriptions.keys().copied().collect();
        ids.into_iter().for_each(|id| self.set_following(id, FeedState::NotYet));
        self.outcomes
            .iter_mut()
            .filter(|(_, outcome)| matches!(outcome, Outcome::Passed(..)))
            .for_each(|it| it.1 = Outcome::LookAgain);
        let interrupted: Vec<_> =
            self.barriers.values_mut().chain(&mut self.waiting).flat_map(|it| it.readers.drain(..)).collect();
        self.outcomes.push((interrupted, Outcome::LookAgain));
        self.waiting.clear();
        self.pause.start();
    }

    /// If even this fails, it is tried again with each batch.
    pub(super) fn mark_withdrawals(&mut self) {
        let markers = withdrawals::between(&self.durable, &self.catalog);
        if let Err(error) = self.store.withdrawn.set(&markers)
            && !markers.is_empty()
            && !self.catalog.is_same(&self.published.borrow())
        {
            tracing::error!(%error, "a withdrawal of access is not on disk, and a restart would undo it");
        }
    }

    /// Tries whether the store can be written again.
    pub(super) fn repair(&mut self) -> store::Result<()> {
        // While the link is down, the intact parts of a corrupt file are all that there is.
        if self.catalog.fault.is_none() || (self.corrupt && !self.connected) {
            return Ok(());
        }
        if self.corrupt {
            let mut documents = wire::Discovery::default();
            let _ = self.store.entries(EntryKind::Discovery, |name, reply| {
                _ = documents.changed.insert(String::from_utf8_lossy(name).into(), reply)
            });
            documents.names = documents.changed.keys().cloned().collect();
            self.unsaved_discovery.get_or_insert(documents);
            for subscription in self.catalog.subscriptions.values_mut() {
                Arc::make_mut(subscription).head = subscription.cleared_head();
            }
            self.recreate()?;
        }
        self.store.probe()?;
        let fault = self.catalog.fault.take();
        self.save().inspect_err(|_| self.catalog.fault = fault)?;
        tracing::info!("the store can be written again");
        self.unsettled = true;
        Ok(())
    }

    pub(super) fn recreate(&mut self) -> store::Result<()> {
        self.durable = Catalog::default();
        self.corrupt = true;
        self.store.recreate()?;
        self.corrupt = false;
        self.to_refetch.clear();
        Ok(())
    }
}
