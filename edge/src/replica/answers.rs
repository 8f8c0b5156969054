//! Acts on the cloud's answers to Applications and barriers.

use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::sha256;
use holdfast_proto::wire::{Body, Credential, Failure, Kinds, Verb};

use super::applications::Application;
use super::catalog::{FeedState, Grant, GrantKey, Mark, Rejection, Subscription};
use super::engine::{Engine, Waiting};
use super::grants::room::{self, Room};
use super::input::{Ask, Need, Outcome};
use super::sync;
use crate::auth::Caller;
use crate::store::rows::{Head, State};
use crate::store::{self, Result};

const RECENT_REJECTIONS: usize = 16;

impl Engine {
    pub(super) fn receive(&mut self, stream: u64, body: Body) -> Result<()> {
        if let Some(waiting) = self.barriers.remove(&stream) {
            self.end_barrier(waiting, body);
            return Ok(());
        }
        match body {
            Body::Approved(approved) => self.approve(stream, approved.verbs().collect()),
            Body::Rejected(why) => return self.reject(stream, why.into()),
            Body::Restored(_) => return self.start_afresh(stream),
            Body::Stale(stale) => self.note_trouble(stream, &stale.reason, stale.seconds),
            body => return self.feed(stream, body),
        }
        Ok(())
    }

    fn end_barrier(&mut self, waiting: Waiting, body: Body) {
        let Ask { need, caller, credential, verb, scope } = waiting.ask.clone();
        let live = match need {
            Need::Barrier { subscription, .. } => {
                self.catalog.subscriptions.get(&subscription).filter(|it| it.following == FeedState::Live)
            }
            Need::Follow => None,
        };
        let outcome = match (body, live) {
            (Body::Passed(passed), Some(subscription)) => Outcome::Passed(passed, subscription.clone()),
            (Body::Rejected(why), live) => match Failure::from(why) {
                why @ Failure::Answer(_) => {
                    self.denied(&caller, &credential, Some(verb), &scope, &why);
                    why.into()
                }
                why if live.is_some() => why.into(),
                _ => Outcome::LookAgain,
            },
            // The subscription fell out of step on the way, so what was sent before may not have been applied.
            _ => Outcome::LookAgain,
        };
        self.answer(waiting, outcome);
    }

    fn approve(&mut self, stream: u64, verbs: Vec<Verb>) {
        let Some(application) = self.applications.get_mut(&stream) else { return };
        self.unsettled |= !std::mem::replace(&mut application.approved, true);
        application.verb = None;
        let (key, needs_subscription) = (application.key(), application.follows && application.subscription.is_none());
        if needs_subscription {
            self.last_subscription += 1;
            let id = self.last_subscription;
            application.subscription = Some(id);
            let head = Head { floor: self.inherited_floor(&key.1), ..Head::default() };
            self.catalog
                .subscriptions
                .insert(id, Subscription::new(id, (*key.1).clone(), Kinds::default(), head).into());
            tracing::info!(scope = %key.1, "following a new scope");
        }
        match self.catalog.grants.get(&key) {
            Some(grant) if grant.verbs == verbs => {}
            Some(grant) => {
                let grant = Grant { verbs, ..grant.clone() };
                Arc::make_mut(&mut self.catalog.grants).insert(key, grant);
            }
            None => self.add_grant(key, verbs),
        }
    }

    fn add_grant(&mut self, key: GrantKey, verbs: Vec<Verb>) {
        while let Room::Instead(least) = room::find(&self.catalog, &key.0) {
            tracing::debug!(scope = %least.1, "a scope makes room for another");
            self.withdraw(|key| *key == least);
        }
        let grant = Grant { verbs, idle_hours: 0, read: Mark::default() };
        grant.read.set();
        Arc::make_mut(&mut self.catalog.grants).insert(key, grant);
    }

    fn reject(&mut self, stream: u64, why: Failure) -> Result<()> {
        if !why.is_answer() {
            self.note_trouble(stream, &why.message(), 0);
        }
        let Some(application) = self.end_application(stream) else { return Ok(()) };
        let Application { caller, scope, credential, verb, subscription, .. } = &application;
        let is_news = |ask: &Ask| match (&why, ask.need) {
            (Failure::Answer(_), Need::Follow) => {
                *verb == Some(ask.verb) && ask.credential == *credential && ask.scope == *scope
            }
            (Failure::Answer(_), Need::Barrier { .. }) => false,
            (_, Need::Follow) => ask.scope == *scope,
            (_, Need::Barrier { subscription: id, .. }) => Some(id) == *subscription,
        };
        let (told, others) = std::mem::take(&mut self.waiting).into_iter().partition(|waiting| is_news(&waiting.ask));
        self.waiting = others;
        for waiting in told {
            // What is stored is served, as in any other outage.
            let is_held = waiting.ask.need != Need::Follow && matches!(why, Failure::NotReplicable(_));
            self.answer(waiting, Outcome::from(if is_held { why.clone().into_unavailable() } else { why.clone() }));
        }

        match (&why, why.code()) {
            // None of these is a verdict on the caller, so the grant stays.
            (Failure::Unavailable(_) | Failure::Limit(_) | Failure::NotReplicable(_), _) => {
                if matches!(why, Failure::NotReplicable(_)) {
                    self.note_rejection(scope, &why);
                }
                self.paused.insert(application.key());
                self.pause.start();
            }
            (Failure::Answer(_), 401 | 403) => self.denied(caller, credential, *verb, scope, &why),
            (_, code) => {
                self.note_rejection(scope, &why);
                // A get fails on a path that a list of the same scope does not take.
                if *verb != Some(Verb::Get) || application.follows {
                    self.withdraw(|(_, granted)| granted == scope);
                }
                if code == 404
                    && let Some(mut sync) = subscription.and_then(|id| self.sync(id))
                    && sync.subscription.is_complete()
                {
                    sync.close()?;
                }
            }
        }
        Ok(())
    }

    /// The cloud has not been able to keep an Application's subscription current for `seconds`.
    fn note_trouble(&mut self, stream: u64, reason: &str, seconds: u64) {
        let since = self.now.saturating_sub(seconds);
        let id = self.applications.get(&stream).and_then(|it| it.subscription);
        if let Some(subscription) = id.and_then(|id| self.subscription_mut(id)) {
            if subscription.is_current() {
                subscription.head.confirmed = since;
            }
            subscription.trouble = Some(reason.into());
        }
    }

    /// The apiserver has refused a caller: one of its reads, or without a verb, all of a scope.
    pub(super) fn denied(
        &mut self,
        caller: &Caller,
        credential: &Credential,
        verb: Option<Verb>,
        scope: &Arc<Scope>,
        why: &Failure,
    ) {
        if !caller.loses_rights_routinely() || verb.is_some() {
            self.note_rejection(scope, why);
        }
        match (why.code(), credential.token(), verb) {
            (401, Some(token), _) => self.retire_token(&sha256(token.as_bytes())),
            (401 | 403, _, None) => self.withdraw(|(holder, granted)| holder == caller && granted == scope),
            (401 | 403, _, Some(verb)) => {
                let keys: Vec<_> = self.catalog.grants_for(caller, verb, scope).map(|(key, _)| key.clone()).collect();
                if !keys.is_empty() {
                    self.withdraw(|key| keys.contains(key));
                    // Its other grants have probably gone the same way. Renewing them finds out.
                    self.cancel_where(|it| it.caller == *caller && it.scope.resource == scope.resource);
                }
            }
            _ => {}
        }
    }

    pub(super) fn withdraw(&mut self, doomed: impl Fn(&GrantKey) -> bool) {
        if self.catalog.grants.keys().any(&doomed) {
            Arc::make_mut(&mut self.catalog.grants).retain(|key, _| !doomed(key));
            // A renewal that is under way must not bring it back.
            self.cancel_where(|it| it.verb.is_none() && doomed(&it.key()));
            self.unsettled = true;
        }
    }

    fn note_rejection(&mut self, scope: &Arc<Scope>, why: &Failure) {
        let rejection = Rejection { at: self.now, scope: scope.clone(), code: why.code(), message: why.message() };
        let recent = Arc::make_mut(&mut self.catalog.rejections);
        match recent.iter().position(|it| it.scope == *scope && it.message == rejection.message) {
            Some(repeat) => _ = recent.remove(repeat),
            None => {
                tracing::warn!(%scope, code = rejection.code, reason = rejection.message, "the cloud has rejected a read")
            }
        }
        recent.push_front(rejection);
        recent.truncate(RECENT_REJECTIONS);
    }

    /// The cluster was restored from a backup, so its versions say nothing about ours.
    fn start_afresh(&mut self, stream: u64) -> Result<()> {
        let Some(Application { scope, .. }) = self.end_application(stream) else { return Ok(()) };
        tracing::warn!(resource = %scope.resource, "the cluster is older than the edge; starting afresh");
        self.cancel_where(|it| it.scope.resource == scope.resource);
        let ids: Vec<_> = self
            .catalog
            .subscriptions
            .values()
            .filter(|it| it.scope.resource == scope.resource)
            .map(|it| it.id)
            .collect();
        for id in ids {
            if let Some(mut sync) = self.sync(id) {
                sync.clear()?;
                let head = &mut sync.subscription.head;
                (head.floor, head.lost_at, head.caught_up_at) = (0, 0, 0);
            }
        }
        Ok(())
    }

    fn feed(&mut self, stream: u64, body: Body) -> Result<()> {
        let now = self.now;
        let Some(id) = self.applications.get(&stream).and_then(|it| it.subscription) else { return Ok(()) };
        let Some(mut sync) = self.sync(id) else { return Ok(()) };
        let before = sync.subscription.head;
        if matches!(body, Body::Commit(_)) {
            sync.subscription.trouble = None;
        }
        let step = || {
            Ok::<_, sync::Error>(match body {
                Body::Resync(_) => (FeedState::NotYet, Some(Body::Held(sync.held()?))),
                Body::Offer(offer) => (FeedState::NotYet, Some(Body::Inventory(sync.inventory(&offer)?))),
                Body::Objects(objects) => sync.stage(objects).map(|()| (FeedState::NotYet, None))?,
                Body::Commit(commit) => sync.commit(commit).map(|()| (FeedState::Live, None))?,
                Body::Changes(changes) => sync.apply(changes).map(|()| (FeedState::Live, None))?,
                _ => (sync.subscription.following, None),
            })
        };
        match step() {
            Ok((following, reply)) => {
                // Only beside a change, which is written anyway.
                if sync.subscription.head != before && sync.subscription.trouble.is_none() {
                    sync.subscription.head.confirmed = now;
                }
                if std::mem::replace(&mut sync.subscription.following, following) != following
                    && following == FeedState::Live
                {
                    self.unsettled = true;
                }
                reply.into_iter().for_each(|reply| self.send(stream, reply));
                if before.state() != State::Complete {
                    self.inherit_floor(stream, id);
                }
            }
            Err(sync::Error::Store(error)) if !matches!(error, store::Error::Damaged(_)) => return Err(error),
            Err(error) => {
                tracing::warn!(scope = %sync.subscription.scope, %error, "a subscription must sync again");
                if matches!(error, sync::Error::Store(_)) {
                    sync.clear()?;
                }
                self.paused.extend(self.applications.get(&stream).map(Application::key));
                self.pause.start();
                self.cancel(stream);
            }
        }
        Ok(())
    }
}
