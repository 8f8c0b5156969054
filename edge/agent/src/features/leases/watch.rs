//! Follows the changes of local leases for one client.

use futures::Stream;
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_replica::auth;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::storage::{LeaseStorage, Notice};
use super::{Leases, row};
use crate::authz::{Allowed, Asker, Attributes, WatchPermit};
use crate::serve::watch::{Event, WatchOptions};
use crate::serve::watching::{BOOKMARK_INTERVAL, Sink, deadline};

/// One client's watch of local leases.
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

fn tell(sink: &mut impl Sink, notice: &Notice) {
    let (Notice::Added(json) | Notice::Modified(json) | Notice::Deleted(json)) = notice;
    let record = Record { row: &row(json), json };
    let _ = sink.event(match notice {
        Notice::Added(_) => Event::Added(record),
        Notice::Modified(_) => Event::Modified(record),
        Notice::Deleted(_) => Event::Deleted(record),
    });
}

impl Watch {
    fn initial_events(&self, storage: &LeaseStorage) -> Result<Vec<Notice>, Status> {
        let leases = if self.options.initial_events { storage.list(&self.scope, self.version)? } else { Vec::new() };
        Ok(leases.into_iter().map(|(_, json)| Notice::Added(json)).collect())
    }

    fn step(&mut self, storage: &LeaseStorage) -> Result<Vec<Notice>, Status> {
        let notices = storage.since(&self.scope, self.version)?;
        self.version = storage.version();
        Ok(notices)
    }

    fn is_allowed(&self, Leases { authorizer, .. }: &Leases, own_permit: Option<&WatchPermit>) -> bool {
        let is_known = |token| authorizer.upstream.replica.catalog().tokens.contains_key(&auth::hash_of(token));
        let has_permit = match own_permit {
            Some(permit) => !permit.withdrawn.is_cancelled(),
            None => authorizer.allows(&self.asker.caller, &self.attributes),
        };
        has_permit && self.asker.credential.token().is_none_or(is_known)
    }

    /// Streams the watch's events. It ends with its permit, and the client's next watch says why.
    pub fn follow(mut self, leases: Leases, mut sink: impl Sink) -> impl Stream<Item = Vec<u8>> + Send + 'static {
        let (mut changes, mut verdicts) = (leases.storage.changes(), leases.authorizer.permits.changes());
        let own_permit = match self.allowed {
            Allowed::ByPermit => None,
            Allowed::ByReview => leases.authorizer.permit_for_watch(&self.asker.caller, &self.attributes),
        };
        let withdrawn = own_permit.as_ref().map(|it| it.withdrawn.clone()).unwrap_or_default();
        let deadline = deadline(self.options);
        let next_alarm = move || deadline.min(Instant::now() + BOOKMARK_INTERVAL);
        async_stream::stream! {
            let mut alarm = next_alarm();
            let mut is_initial = true;
            while self.is_allowed(&leases, own_permit.as_deref()) {
                let notices = match is_initial {
                    true => self.initial_events(&leases.storage.read()),
                    false => self.step(&leases.storage.read()),
                };
                // One at a time, so that a client that does not read holds no copy of them all.
                for notice in notices.iter().flatten() {
                    tell(&mut sink, notice);
                    yield sink.take();
                }
                let is_due = alarm <= Instant::now() && !is_initial;
                match &notices {
                    Err(status) => sink.error(status.clone()),
                    Ok(_) if is_initial && self.options.marks_end => _ = sink.event(Event::InitialEnd(self.version)),
                    Ok(_) if is_due && self.options.bookmarks => _ = sink.event(Event::Bookmark(self.version)),
                    Ok(_) => {}
                }
                let bytes = sink.take();
                if !bytes.is_empty() {
                    yield bytes;
                }
                if notices.is_err() || (is_due && alarm == deadline) {
                    break;
                }
                if std::mem::take(&mut is_initial) {
                    continue;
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
