//! Opens the Applications and barriers that reads need.

use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{self, Body, Credential, Empty, Failure, Held, MAX_BARRIERS, Verb};

use super::catalog::{FeedState, GrantKey};
use super::engine::{Engine, Waiting};
use super::grants::room::{self, MAX_GRANTS, MAX_GRANTS_PER_CALLER, Room, SLACK};
use super::input::{Ask, Need, Outcome};
use crate::auth::Caller;
use crate::store::rows::{State, SubscriptionId};
use crate::store::{self, Result};

pub struct Application {
    pub caller: Caller,
    pub scope: Arc<Scope>,
    pub credential: Credential,
    /// Of the read that it was opened for, until it is approved.
    pub verb: Option<Verb>,
    pub approved: bool,
    /// It asks for the scope's objects, and not only for access.
    pub follows: bool,
    pub subscription: Option<SubscriptionId>,
}

impl Application {
    pub fn key(&self) -> GrantKey {
        (self.caller.clone(), self.scope.clone())
    }

    fn is_for(&self, caller: &Caller, scope: &Scope) -> bool {
        self.caller == *caller && *self.scope == *scope
    }
}

impl Engine {
    pub(super) fn apply(
        &mut self,
        (caller, scope): GrantKey,
        credential: Credential,
        verb: Option<Verb>,
        follows: bool,
    ) -> Result<()> {
        let subscription = self.catalog.exactly(&scope).map(|it| it.id).filter(|_| follows);
        let held = match subscription.and_then(|id| self.sync(id)) {
            Some(mut sync) => {
                if sync.subscription.head.state() == State::Closed {
                    sync.clear()?;
                }
                Some(sync.held().or_else(|error| match error {
                    store::Error::Damaged(_) => sync.clear().and_then(|()| sync.held()),
                    other => Err(other),
                })?)
            }
            None => follows.then(|| Held { floor: self.inherited_floor(&scope), ..Held::default() }),
        };
        let grant = self.catalog.grants.get(&(caller.clone(), scope.clone()));
        let application = wire::Application {
            granted: grant.iter().flat_map(|grant| &grant.verbs).map(|&verb| verb.into()).collect(),
            scope: Some((&*scope).into()),
            credential: Some(credential.clone()),
            verb: verb.map(Into::into),
            held,
        };
        let stream = self.open_stream(Body::Application(application));
        self.applications
            .insert(stream, Application { caller, scope, credential, verb, approved: false, follows, subscription });
        Ok(())
    }

    /// A new subscription takes over gets that subscriptions with selectors have answered so far.
    pub(super) fn inherited_floor(&self, scope: &Scope) -> u64 {
        let overlaps = |other: &Scope| {
            let meets =
                other.namespace.as_ref().zip(scope.namespace.as_ref()).is_none_or(|(theirs, ours)| theirs == ours);
            meets && other.resource == scope.resource && other.has_selectors() && other.single().is_none()
        };
        let others = self.catalog.subscriptions.values().filter(|other| overlaps(&other.scope));
        let takes_gets = scope.single().is_some() || !scope.has_selectors();
        others.filter(|_| takes_gets).map(|other| other.floor()).max().unwrap_or_default()
    }

    /// The others have gone on answering while its first sync was under way.
    pub(super) fn inherit_floor(&mut self, stream: u64, id: SubscriptionId) {
        let complete = self.catalog.subscriptions.get(&id).filter(|it| it.is_complete());
        let floor = complete.map_or(0, |it| self.inherited_floor(&it.scope));
        if let Some(subscription) = self.subscription_mut(id).filter(|it| it.floor() < floor) {
            subscription.head.floor = floor;
            // Renewing it raises its version, so that it can be served offline.
            self.cancel(stream);
        }
    }

    /// Forgets an Application that the cloud knows to be over.
    pub(super) fn end_application(&mut self, stream: u64) -> Option<Application> {
        let application = self.applications.remove(&stream)?;
        self.unsettled = true;
        if let Some(id) = application.subscription {
            self.set_following(id, FeedState::NotYet);
        }
        Some(application)
    }

    pub(super) fn cancel_where(&mut self, doomed: impl Fn(&Application) -> bool) {
        let streams: Vec<_> =
            self.applications.iter().filter(|(_, it)| doomed(it)).map(|(stream, _)| *stream).collect();
        streams.into_iter().for_each(|stream| self.cancel(stream));
    }

    pub(super) fn cancel(&mut self, stream: u64) {
        self.end_application(stream);
        self.send(stream, Body::Cancel(Empty {}));
    }

    /// Moves each waiting read on, as far as it can go.
    pub(super) fn serve_waiting(&mut self) -> Result<()> {
        for _ in 0..self.waiting.len() {
            let Some(waiting) = self.waiting.pop_front() else { break };
            let ask = waiting.ask.clone();
            match ask.need {
                _ if waiting.readers.iter().all(|reader| reader.is_closed()) => {}
                _ if self.catalog.fault.is_some() => self.answer(waiting, Outcome::LookAgain),
                Need::Follow => self.follow(ask, waiting)?,
                Need::Barrier { subscription, version } => self.barrier(ask, waiting, subscription, version),
            }
        }
        Ok(())
    }

    fn follow(&mut self, Ask { caller, credential, verb, scope, .. }: Ask, waiting: Waiting) -> Result<()> {
        let granted = self.catalog.allows(&caller, verb, &scope);
        let covered = self.catalog.covering(&scope).any(|it| it.is_followed());
        if granted && covered {
            self.answer(waiting, Outcome::LookAgain);
            return Ok(());
        }
        let syncing = self.applications.values().any(|it| it.follows && it.scope == scope);
        let asked = self.applications.values().any(|it| !it.approved && it.is_for(&caller, &scope));
        let key = (caller, scope);
        if asked || (granted && syncing) {
            self.waiting.push_back(waiting);
        } else if !self.has_room_for(&key) {
            let full = format!(
                "this edge follows at most {MAX_GRANTS} scopes, and {MAX_GRANTS_PER_CALLER} for one caller, and all are in use"
            );
            self.answer(waiting, Failure::limit(full).into());
        } else {
            self.waiting.push_back(waiting);
            self.apply(key, credential, Some(verb), !covered && !syncing)?;
        }
        Ok(())
    }

    fn has_room_for(&self, key: &GrantKey) -> bool {
        let open = self.applications.values().filter(|it| it.caller == key.0).count();
        let may_ask = self.applications.len() < MAX_GRANTS + SLACK && open < MAX_GRANTS_PER_CALLER + SLACK;
        self.catalog.grants.contains_key(key) || (may_ask && !matches!(room::find(&self.catalog, &key.0), Room::Full))
    }

    fn barrier(&mut self, ask: Ask, waiting: Waiting, id: SubscriptionId, version: u64) {
        let Some(subscription) = self.catalog.subscriptions.get(&id).filter(|it| it.is_followed()) else {
            return self.answer(waiting, Outcome::LookAgain);
        };
        let stream = self.applications.iter().find(|(_, it)| it.subscription == Some(id)).map(|(stream, _)| *stream);
        match stream {
            // Half the cloud's limit, which may count a barrier for a moment after it has answered it.
            Some(application)
                if subscription.following == FeedState::Live && self.barriers.len() < MAX_BARRIERS / 2 =>
            {
                let (scope, credential) = (Some((&*ask.scope).into()), Some(ask.credential));
                let stream = self.open_stream(Body::Barrier(wire::Barrier {
                    application,
                    scope,
                    credential,
                    verb: ask.verb.into(),
                    version,
                }));
                self.barriers.insert(stream, waiting);
            }
            Some(_) => self.waiting.push_back(waiting),
            None => {
                // Someone waits, so try again now.
                let scope = subscription.scope.clone();
                self.paused.retain(|(_, paused)| *paused != scope);
                self.unsettled = true;
                self.waiting.push_back(waiting);
            }
        }
    }
}
