//! The one read path, online and offline: decides what a get, list or watch needs next.

use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Credential, Failure, Passed, Reply, Verb};

use super::cursor::Cursor;
use crate::auth::Caller;
use crate::catalog::{Catalog, FeedState, Subscription};
use crate::input::{Ask, Need, Outcome};
use crate::store::rows::SubscriptionId;
use crate::store::{self, Reader};
use holdfast_proto::view_version::is_view_version;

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

/// What a read is to do next.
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

/// Whether the cloud can be asked.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Cloud,
    StoreAlone,
}

/// With the subscription that could not be read.
type Planned<T> = Result<T, (SubscriptionId, store::Error)>;

/// The answer to a read, as a cursor to take it from.
pub struct Served {
    pub cursor: Cursor,
    /// The read asked for the newest data, and got what there is.
    pub stale: bool,
}

/// A get, list or watch on its way to an answer.
pub struct Read {
    pub caller: Caller,
    pub credential: Credential,
    pub verb: Verb,
    pub scope: Arc<Scope>,
    pub freshness: Freshness,
    /// Why the cloud cannot be asked. Once set, the read is an offline one.
    pub offline: Option<String>,
    /// Why no informer follows the scope, if the operator can change that.
    pub not_followed: Option<String>,
    /// The cloud's own word on why it cannot be asked, if it has given one.
    rejection: Option<Failure>,
    /// The last barrier, with its subscription as it was when that passed.
    passed: Option<(Passed, Arc<Subscription>)>,
    rounds: u32,
}

/// The subscriptions that can answer a read, the newest first.
#[derive(Default)]
struct Sources<'a> {
    complete: Vec<&'a Arc<Subscription>>,
    /// What an earlier answer to the same read may have been as new as.
    floor: Version,
}

impl Read {
    /// Begins a read that may ask the cloud.
    pub fn new(caller: Caller, credential: Credential, verb: Verb, scope: Arc<Scope>, freshness: Freshness) -> Self {
        let (offline, not_followed, rejection, passed) = Default::default();
        Self { caller, credential, verb, scope, freshness, offline, not_followed, rejection, passed, rounds: 0 }
    }

    /// Gives a cursor on what is stored for the caller, however old. The cloud is not asked.
    pub fn stored(caller: Caller, verb: Verb, scope: Arc<Scope>, catalog: &Catalog, reader: &Reader) -> Option<Cursor> {
        let read = Self::new(caller, Credential::default(), verb, scope, Freshness::AtLeast(0));
        match read.plan(catalog, reader, Reach::StoreAlone) {
            Ok(Step::Serve(served)) => Some(served.cursor),
            _ => None,
        }
    }

    /// Whether the cloud's rejection has told the client to try again.
    pub fn is_to_be_retried(&self) -> bool {
        self.rejection.as_ref().is_some_and(|why| why.retry().is_some())
    }

    /// Gives the refusal of an offline read. `lack` says what the edge does not have.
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
            Outcome::Rejected(why) => match why {
                why @ Failure::Unavailable(_) => (self.offline, self.rejection) = (Some(why.message()), Some(why)),
                why @ Failure::NotReplicable(_) => {
                    self.not_followed = (why.code() == 403).then(|| why.message());
                    return Some(Step::Forward);
                }
                Failure::Limit(_) if self.verb != Verb::Watch => return Some(Step::Forward),
                why => return Some(Step::Refuse(why.into_reply())),
            },
        }
        None
    }

    /// Decides from the catalog what the read needs next.
    pub fn step(&mut self, catalog: &Catalog, reader: &Reader) -> Step {
        self.rounds += 1;
        let reach = if self.offline.is_none() { Reach::Cloud } else { Reach::StoreAlone };
        let is_exact = matches!(self.freshness, Freshness::Exact(_)) && catalog.view_of(&self.scope).is_none();
        if reach == Reach::Cloud && (catalog.fault.is_some() || self.rounds > MAX_ROUNDS || is_exact) {
            return Step::Forward;
        }
        self.plan(catalog, reader, reach).unwrap_or_else(|(id, error)| Step::Failed(id, error))
    }

    /// Gives the 410 for a read that only the view can answer. The apiserver and other subscriptions would wait for a
    /// view version for ever, and would never take the view's objects away from a watcher.
    pub fn refusal_outside_view(&self, catalog: &Catalog) -> Option<Reply> {
        let (version, is_of_view) = match self.freshness {
            Freshness::Newest => return None,
            Freshness::Resume(from) => (from, catalog.may_be_of_view(&self.scope, from)),
            Freshness::AtLeast(at) | Freshness::Exact(at) | Freshness::Page(at) => (at, is_view_version(at)),
        };
        is_of_view.then(|| of_other_history(version))
    }

    fn plan(&self, catalog: &Catalog, reader: &Reader, reach: Reach) -> Planned<Step> {
        let is_granted = catalog.allows(&self.caller, self.verb, &self.scope);
        match catalog.view_of(&self.scope) {
            Some((view, source)) if is_granted => return self.plan_in_view(view, source, reader, reach),
            Some(_) => {}
            None => {
                if let Some(reply) = self.refusal_outside_view(catalog) {
                    return Ok(Step::Refuse(reply));
                }
            }
        }
        let sources = if is_granted { self.sources(catalog, reader)? } else { Sources::default() };
        let followed = sources.complete.iter().find(|it| it.is_followed());
        let newest = match (reach, sources.complete.first(), followed) {
            (Reach::StoreAlone, Some(newest), _) => newest,
            (Reach::StoreAlone, None, _) => return Ok(Step::Uncovered),
            (Reach::Cloud, Some(newest), Some(followed)) => {
                if let Some(version) = self.barrier_needed(newest, self.least_version(sources.floor)) {
                    return Ok(Step::Ask(self.ask(Need::Barrier { subscription: followed.id, version })));
                }
                newest
            }
            // A new subscription would not reach back to the first page.
            (Reach::Cloud, ..) if matches!(self.freshness, Freshness::Page(_)) => return Ok(Step::Forward),
            (Reach::Cloud, ..) => return Ok(Step::Ask(self.ask(Need::Follow))),
        };

        let version = newest.head.version;
        Ok(match self.freshness {
            // A watch from the future just waits, as at the apiserver.
            Freshness::Resume(from) if version >= sources.floor && (reach == Reach::Cloud || from <= version) => {
                self.resume_watch(from, &sources, catalog, reader)?
            }
            Freshness::Page(at) => self.continue_list(at, &sources, reader, reach)?,
            Freshness::Exact(at) if at != version => Step::Refuse(sources.expired(at)),
            _ => self.serve_newest(newest, sources.floor, reader, reach),
        })
    }

    /// A watch or a page goes on only from a version in the view's own log.
    fn plan_in_view(
        &self,
        view: &Arc<Subscription>,
        source: &Subscription,
        reader: &Reader,
        reach: Reach,
    ) -> Planned<Step> {
        let sources = Sources { complete: vec![view], floor: 0 };
        let rewind_to = |at| self.rewind(&sources, |view| at <= view.head.version, at, reader);
        let wanted = match self.freshness {
            Freshness::Resume(at) | Freshness::Page(at) | Freshness::Exact(at) => {
                return Ok(rewind_to(at)?.unwrap_or_else(|| Step::Refuse(of_other_history(at))));
            }
            Freshness::AtLeast(wanted) => wanted,
            Freshness::Newest => 0,
        };
        let is_new_enough = if is_view_version(wanted) {
            // A lower number alone proves nothing: it may be that of another view.
            rewind_to(wanted)?.is_some()
        } else if let Some(version) = self.barrier_needed(source, wanted).filter(|_| reach == Reach::Cloud) {
            return Ok(Step::Ask(self.ask(Need::Barrier { subscription: source.id, version })));
        } else {
            let is_proven =
                |(passed, _): &(Passed, _)| wanted <= passed.cluster && passed.holds_at(source.head.version);
            wanted <= source.head.version || self.passed.as_ref().is_some_and(is_proven)
        };
        // After a 410 a reflector lists without a version. After a 503 it would ask for the same one again.
        if !is_new_enough {
            return Ok(Step::Refuse(of_other_history(wanted)));
        }
        Ok(serve(self.cursor(view, reader), self.freshness == Freshness::Newest && reach == Reach::StoreAlone))
    }

    fn serve_newest(&self, newest: &Arc<Subscription>, floor: Version, reader: &Reader, reach: Reach) -> Step {
        let (version, wanted) = (newest.head.version, self.least_version(floor));
        match reach {
            Reach::Cloud if version < wanted => Step::Forward,
            Reach::StoreAlone if version < wanted => Step::Refuse(
                self.refusal(format_args!("this edge holds {} at version {version}, not yet at {wanted}", self.scope)),
            ),
            _ => serve(self.cursor(newest, reader), self.freshness == Freshness::Newest && reach == Reach::StoreAlone),
        }
    }

    /// The oldest version that will do.
    fn least_version(&self, floor: Version) -> Version {
        match self.freshness {
            Freshness::AtLeast(wanted) | Freshness::Resume(wanted) => wanted.max(floor),
            Freshness::Newest => floor,
            Freshness::Exact(_) | Freshness::Page(_) => 0,
        }
    }

    /// If `newest` cannot be served without a barrier: the version that it is short of, or 0.
    fn barrier_needed(&self, newest: &Subscription, wanted: Version) -> Option<Version> {
        let version = newest.head.version;
        let is_needed = match &self.passed {
            None => version < wanted || self.freshness == Freshness::Newest,
            // Events that came after the barrier passed may lead through a state that is older than the barrier.
            Some((passed, through)) => {
                // One with selectors does not see what becomes of an object outside them.
                let sees_all = through.id == newest.id || through.covers(&self.scope);
                let equal_from = if sees_all { through.head.version } else { passed.equal_until };
                self.freshness == Freshness::Newest && !(version >= equal_from && passed.holds_at(version))
            }
        };
        is_needed.then_some(if version < wanted { wanted } else { 0 })
    }

    fn cursor(&self, subscription: &Arc<Subscription>, reader: &Reader) -> Cursor {
        Cursor::at_head(subscription.clone(), self.scope.clone(), reader.clone())
    }

    /// Gives the `Ask` for a need of this read.
    pub fn ask(&self, need: Need) -> Ask {
        Ask {
            need,
            caller: self.caller.clone(),
            credential: self.credential.clone(),
            verb: self.verb,
            scope: self.scope.clone(),
        }
    }

    fn sources<'a>(&'a self, catalog: &'a Catalog, reader: &Reader) -> Planned<Sources<'a>> {
        let covering: Vec<_> = catalog.covering(&self.scope).collect();
        let mut floor = covering.iter().map(|it| it.floor()).max().unwrap_or_default();
        let mut complete: Vec<_> = covering.into_iter().filter(|it| it.is_complete()).collect();
        if complete.is_empty() && self.verb == Verb::Get {
            // A subscription with selectors knows of an object that it holds, unless another has seen it go since.
            let may_hold =
                |it: &&Arc<Subscription>| !it.is_view() && it.scope.may_hold(&self.scope) && it.fits(&self.scope);
            for subscription in catalog.subscriptions.values().filter(may_hold) {
                let can_tell = subscription.is_complete() && subscription.scope.opaque().next().is_none();
                let find = || self.cursor(subscription, reader).find().map_err(|error| (subscription.id, error));
                if can_tell && find()?.is_some() {
                    complete.push(subscription);
                }
                floor = floor.max(subscription.head.lost_at);
            }
        }
        complete.sort_by_key(|it| std::cmp::Reverse((it.head.version, it.following == FeedState::Live)));
        Ok(Sources { complete, floor })
    }

    /// Where a watch resumes: in a log that reaches back to `from`. Without one it gets 410, and its client lists
    /// again.
    fn resume_watch(&self, from: Version, sources: &Sources<'_>, catalog: &Catalog, reader: &Reader) -> Planned<Step> {
        if self.may_be_inside_catch_up(catalog, from, reader) {
            return Ok(Step::Refuse(sources.expired(from)));
        }
        // A client may have seen part of a catch-up in one subscription, so it must not resume in an older one.
        let rewound = self.rewind(sources, |it| it.head.version >= sources.floor, from, reader)?;
        Ok(rewound.unwrap_or_else(|| Step::Refuse(sources.expired(from))))
    }

    /// A client that left in the middle of a catch-up holds a mix of moments. No other subscription's events can
    /// complete that, even if they reach back to its version.
    fn may_be_inside_catch_up(&self, catalog: &Catalog, version: Version, reader: &Reader) -> bool {
        let mut caught_up_since = catalog.covering(&self.scope).filter(|it| version < it.head.caught_up_at);
        caught_up_since.any(|it| !it.is_complete() || self.cursor(it, reader).rewind(version).is_err())
    }

    fn continue_list(&self, at: Version, sources: &Sources<'_>, reader: &Reader, reach: Reach) -> Planned<Step> {
        let rewound = self.rewind(sources, |it| at <= it.head.version, at, reader)?;
        Ok(rewound.unwrap_or_else(|| match reach {
            Reach::Cloud => Step::Forward,
            Reach::StoreAlone => Step::Refuse(sources.expired(at)),
        }))
    }

    /// Serves from the first usable subscription whose log reaches back to `version`.
    fn rewind(
        &self,
        sources: &Sources<'_>,
        is_usable: impl Fn(&Subscription) -> bool,
        version: Version,
        reader: &Reader,
    ) -> Planned<Option<Step>> {
        for subscription in sources.complete.iter().filter(|it| is_usable(it)) {
            let mut cursor = self.cursor(subscription, reader);
            match cursor.rewind(version) {
                Ok(()) => return Ok(Some(serve(cursor, false))),
                Err(store::Error::Expired) => {}
                Err(error) => return Err((subscription.id, error)),
            }
        }
        Ok(None)
    }
}

impl Sources<'_> {
    fn expired(&self, asked: Version) -> Reply {
        let held = self.complete.first().map_or(0, |it| it.head.version);
        Status::expired(format!("too old resource version: {asked} ({held})")).into()
    }
}

fn of_other_history(version: Version) -> Reply {
    Status::expired(format!("too old resource version: {version} (the local view cannot go on from it)")).into()
}

fn serve(cursor: Cursor, stale: bool) -> Step {
    cursor.subscription.read.set();
    Step::Serve(Served { cursor, stale })
}
