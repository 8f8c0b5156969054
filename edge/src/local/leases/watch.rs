//! Follows the changes of local leases for one client.

use std::sync::Arc;

use futures::Stream;
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::shelf::{Notice, Shelf};
use super::{Leases, row};
use crate::auth;
use crate::local::authorizer::{Allowed, Asker, WatchPermit};
use crate::serve::access::Attributes;
use crate::serve::watch::{Event, WatchOptions};
use crate::serve::watching::{BOOKMARK_INTERVAL, Sink, deadline};

pub struct Watch {
    pub asker: Asker,
    pub attributes: Attributes,
    pub allowed: Allowed,
    pub scope: Scope,
    pub options: WatchOptions,
    /// The client has all up to here.
    pub version: Version,
    /// Among the watches that may be open.
    pub _place: OwnedSemaphorePermit,
}

fn tell(sink: &mut impl Sink, notices: &[Notice]) {
    for notice in notices {
        let (Notice::Added(json) | Notice::Modified(json) | Notice::Deleted(json)) = notice;
        let record = Record { row: &row(json), json };
        let _ = sink.event(match notice {
            Notice::Added(_) => Event::Added(record),
            Notice::Modified(_) => Event::Modified(record),
            Notice::Deleted(_) => Event::Deleted(record),
        });
    }
}

impl Watch {
    fn begin(&self, shelf: &Shelf, sink: &mut impl Sink) -> Result<(), Status> {
        if self.options.initial_events {
            let leases = shelf.list(&self.scope, self.version)?;
            tell(sink, &leases.into_iter().map(|(_, json)| Notice::Added(json)).collect::<Vec<_>>());
        }
        if self.options.marks_end {
            let _ = sink.event(Event::InitialEnd(self.version));
        }
        Ok(())
    }

    fn step(&mut self, shelf: &Shelf, sink: &mut impl Sink) -> Result<(), Status> {
        tell(sink, &shelf.since(&self.scope, self.version)?);
        self.version = shelf.version();
        Ok(())
    }

    fn is_allowed(&self, Leases { authorizer, .. }: &Leases, own_permit: Option<&WatchPermit>) -> bool {
        let is_known = |token| authorizer.upstream.replica.catalog().tokens.contains_key(&auth::hash_of(token));
        let has_permit = match own_permit {
            Some(permit) => !permit.withdrawn.is_cancelled(),
            None => authorizer.allows(&self.asker.caller, &self.attributes),
        };
        has_permit && self.asker.credential.token().is_none_or(is_known)
    }

    /// It ends with its permit, and the client's next watch says why.
    pub fn follow(mut self, leases: Arc<Leases>, mut sink: impl Sink) -> impl Stream<Item = Vec<u8>> + Send + 'static {
        let (mut changes, mut verdicts) = (leases.shelf.changes(), leases.authorizer.permits.changes());
        let own_permit = match self.allowed {
            Allowed::ByPermit => None,
            Allowed::ByReview => leases.authorizer.permit_for_watch(&self.asker.caller, &self.attributes),
        };
        let withdrawn = own_permit.as_ref().map(|it| it.withdrawn.clone()).unwrap_or_default();
        let deadline = deadline(self.options);
        let next_alarm = move || deadline.min(Instant::now() + BOOKMARK_INTERVAL);
        async_stream::stream! {
            let (mut alarm, mut stepped) = (next_alarm(), self.begin(&leases.shelf.read(), &mut sink));
            while self.is_allowed(&leases, own_permit.as_deref()) {
                stepped = stepped.and_then(|()| self.step(&leases.shelf.read(), &mut sink));
                let is_due = alarm <= Instant::now();
                match &stepped {
                    Err(status) => sink.error(status.clone()),
                    Ok(()) if is_due && self.options.bookmarks => _ = sink.event(Event::Bookmark(self.version)),
                    Ok(()) => {}
                }
                let bytes = sink.take();
                if !bytes.is_empty() {
                    yield bytes;
                }
                if stepped.is_err() || (is_due && alarm == deadline) {
                    break;
                }
                if is_due {
                    alarm = next_alarm();
                }
                tokio::select! {
                    _ = changes.changed() => {}
                    _ = verdicts.changed() => {}
                    () = withdrawn.cancelled() => {}
                    () = tokio::time::sleep_until(alarm) => {}
                }
            }
        }
    }
}
