//! The one read path, online and offline: decides what a get, list or watch needs next.

use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Passed, Reply, Verb};

use super::cursor::Cursor;
use crate::auth::Caller;
use crate::replica::catalog::{Catalog, FeedState, Subscription};
use crate::replica::input::{Ask, Need, Outcome};
use crate::store::rows::SubscriptionId;
use crate::store::{self, Reader};

/// A read that needs the cloud more often than this is forwarded.
const MAX_ROUNDS: u32 = 6;

/// Which version a read asks for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Freshness {
    Newest,
    /// With 0, any.
    AtLeast(Version),
    /// A list at exactly this version.
    Exact(Version),
    /// A further page of a list at this version.
    Page(Version),
    /// A watch from this version.
    Resume(Version),
}

pub enum Step {
    Ask(Ask),
    Serve(Served),
    /// The link is up, and the replica cannot answer.
    Forward,
    Refuse(Reply),
    /// The link is down, and no subscription or no grant covers the read.
    Uncovered,
    /// The store has failed to read a subscription.
    Failed(SubscriptionId, store::Error),
}

pub struct Served {
    pub cursor: Cursor,
    /// The read asked for the newest data, and got what there is.
    pub stale: bool,
}

pub struct Read {
    pub caller: Caller,
    pub credential: Credential,
    pub verb: Verb,
    pub scope: Arc<Scope>,
    pub freshness: Freshness,
    /// Why the cloud cannot be asked. Once set, the read is an offline one.
    pub offline: Option<String>,
    /// The cloud's own word on that, if it has given one.
    rejection: Option<Failure>,
    passed: Option<(Passed, Arc<Subscription>)>,
    rounds: u32,
}

/// The subscriptions that can answer a read, the newest first.
struct Sources<'a> {
    complete: Vec<&'a Arc<Subscription>>,
    /// What an earlier answer to the same read may have been as new as.
    floor: Version,
}

impl Read {
    pub fn new(caller: Caller, credential: Credential, verb: Verb, scope: Arc<Scope>, freshness: Freshness) -> Self {
        Self { caller, credential, verb, scope, freshness, offline: None, rejection: None, passed: None, rounds: 0 }
    }

    pub fn is_to_be_retried(&self) -> bool {
        self.rejection.as_ref().is_some_and(|why| why.retry().is_some())
    }

    /// The refusal of an offline read. `lack` says what the edge does not have.
    pub fn refusal(&self, lack: impl std::fmt::Display) -> Reply {
        let no_link = || Failure::unavailable(self.offline.as_deref().unwrap_or_default());
        self.rejection.clone().unwrap_or_else(no_link).explain(lack)
    }

    /// Takes in the outcome of [`Step::Ask`]. Gives the last step, if that decides the read.
    pub fn learn(&mut self, outcome: Outcome) -> Option<Step> {
        self.passed = None;
        match outcome {
            Outcome::LookAgain => {}
            Outcome::Passed(passed, through) => self.passed = Some((passed, through)),
            Outcome::Rejected(why) => match Failure::from(why) {
                why @ Failure::Unavailable(_) => (self.offline, self.rejection) = (Some(why.message()), Some(why)),
                Failure::NotReplicable(reply) | Failure::Limit(reply)
                    if self.verb != Verb::Watch || reply.code == 405 =>
                {
                    return Some(Step::Forward);
                }
                why => return Some(Step::Refuse(why.into_reply())),
            },
        }
        None
    }

    pub fn step(&mut self, catalog: &Catalog, reader: &Reader) -> Step {
        self.rounds += 1;
        let online = self.offline.is_none();
        if online
            && (catalog.fault.is_some() || self.rounds > MAX_ROUNDS || matches!(self.freshness, Freshness::Exact(_)))
        {
            return Step::Forward;
        }
        self.plan(catalog, reader, online).unwrap_or_else(|(id, error)| Step::Failed(id, error))
    }

    fn plan(&self, catalog: &Catalog, reader: &Reader, online: bool) -> Result<Step, (SubscriptionId, store::Error)> {
        let granted = catalog.allows(&self.caller, self.verb, &self.scope);
        let sources = if granted { self.sources(catalog, reader)? } else { Sources { complete: Vec::new(), floor: 0 } };
        let followed = sources.complete.iter().find(|it| it.is_followed());
        let Some(&newest) = sources.complete.first().filter(|_| !online || followed.is_some()) else {
            return Ok(match self.freshness {
                _ if !online => Step::Uncovered,
                Freshness::Page(_) => Step::Forward,
                _ => Step::Ask(self.ask(Need::Follow)),
            });
        };
        let version = newest.head.version;
        let wanted = match self.freshness {
            Freshness::AtLeast(wanted) | Freshness::Resume(wanted) => wanted.max(sources.floor),
            Freshness::Newest => sources.floor,
            Freshness::Exact(_) | Freshness::Page(_) => 0,
        };
        let behind = version < wanted;
        let cursor = Cursor::at_head(newest.clone(), self.scope.clone(), reader.clone());

        if let Some(followed) = followed.filter(|_| online) {
            let needs_barrier = match &self.passed {
                None => behind || self.freshness == Freshness::Newest,
                // Events that came after the barrier passed may lead through a state that is older than the barrier.
                Some((passed, through)) => {
                    // One with selectors does not see what becomes of an object outside them.
                    let sees_all = through.id == newest.id || through.covers(&self.scope);
                    let equal_from = if sees_all { through.head.version } else { passed.equal_until };
                    self.freshness == Freshness::Newest && !(version >= equal_from && passed.holds_at(version))
                }
            };
            if needs_barrier {
                return Ok(Step::Ask(
                    self.ask(Need::Barrier { subscription: followed.id, version: if behind { wanted } else { 0 } }),
                ));
            }
        }
        Ok(match self.freshness {
            // A watch from the future just waits, as at the apiserver.
            Freshness::Resume(from) if version >= sources.floor && (online || from <= version) => {
                match self.may_be_inside_catch_up(catalog, from, reader) {
                    true => Step::Refuse(expired(from, version)),
                    false => self.rewind(&sources, from, reader, online)?,
                }
            }
            Freshness::Page(at) => self.rewind(&sources, at, reader, online)?,
            Freshness::Exact(at) if at != version => Step::Refuse(expired(at, version)),
            _ if behind && online => Step::Forward,
            _ if behind => Step::Refuse(
                self.refusal(format_args!("this edge holds {} at version {version}, not yet at {wanted}", self.scope)),
            ),
            freshness => serve(cursor, freshness == Freshness::Newest && !online),
        })
    }

    pub fn ask(&self, need: Need) -> Ask {
        Ask {
            need,
            caller: self.caller.clone(),
            credential: self.credential.clone(),
            verb: self.verb,
            scope: self.scope.clone(),
        }
    }

    fn sources<'a>(
        &'a self,
        catalog: &'a Catalog,
        reader: &Reader,
    ) -> Result<Sources<'a>, (SubscriptionId, store::Error)> {
        let covering: Vec<_> = catalog.covering(&self.scope).collect();
        let mut floor = covering.iter().map(|it| it.floor()).max().unwrap_or_default();
        let mut complete: Vec<_> = covering.into_iter().filter(|it| it.is_complete()).collect();
        if complete.is_empty() && self.verb == Verb::Get {
            // A subscription with selectors knows of an object that it holds, unless another has seen it go since.
            for subscription in
                catalog.subscriptions.values().filter(|it| it.scope.may_hold(&self.scope) && it.fits(&self.scope))
            {
                let cursor = Cursor::at_head(subscription.clone(), self.scope.clone(), reader.clone());
                let holds = subscription.is_complete() && subscription.scope.opaque().next().is_none();
                if holds && cursor.find().map_err(|error| (subscription.id, error))?.is_some() {
                    complete.push(subscription);
                }
                floor = floor.max(subscription.head.lost_at);
            }
        }
        complete.sort_by_key(|it| std::cmp::Reverse((it.head.version, it.following == FeedState::Live)));
        Ok(Sources { complete, floor })
    }

    /// A client that left in the middle of a catch-up holds a mix of moments. No other subscription's events can
    /// complete that, even if they reach back to its version.
    fn may_be_inside_catch_up(&self, catalog: &Catalog, version: Version, reader: &Reader) -> bool {
        catalog.covering(&self.scope).filter(|it| version < it.head.caught_up_at).any(|it| {
            let mut cursor = Cursor::at_head(it.clone(), self.scope.clone(), reader.clone());
            !it.is_complete() || cursor.rewind(version).is_err()
        })
    }

    /// Serves from the first subscription whose log reaches back to `version`.
    fn rewind(
        &self,
        sources: &Sources<'_>,
        version: Version,
        reader: &Reader,
        online: bool,
    ) -> Result<Step, (SubscriptionId, store::Error)> {
        let is_page = self.verb != Verb::Watch;
        // A client may have seen part of a catch-up in one subscription, so it must not resume in an older one.
        let usable = |it: &&&Arc<Subscription>| {
            if is_page { version <= it.head.version } else { it.head.version >= sources.floor }
        };
        for &subscription in sources.complete.iter().filter(usable) {
            let mut cursor = Cursor::at_head(subscription.clone(), self.scope.clone(), reader.clone());
            match cursor.rewind(version) {
                Ok(()) => return Ok(serve(cursor, false)),
                Err(store::Error::Expired) => {}
                Err(error) => return Err((subscription.id, error)),
            }
        }
        let newest = sources.complete.first().map_or(0, |it| it.head.version);
        Ok(if is_page && online { Step::Forward } else { Step::Refuse(expired(version, newest)) })
    }
}

fn serve(cursor: Cursor, stale: bool) -> Step {
    cursor.subscription.read.set();
    Step::Serve(Served { cursor, stale })
}

fn expired(asked: Version, held: Version) -> Reply {
    Status::expired(format!("too old resource version: {asked} ({held})")).into()
}
