//! Acts on what the cloud sends on an Application's stream.

use holdfast_proto::wire::{Body, Failure, Frame, Verb};

use super::{Application, Applications};
use crate::grants::Refusal;
use crate::grants::room::{self, Room};
use crate::holdings::Holdings;
use crate::store::Result;
use crate::sync::Fed;

/// What it takes to act on one frame of an Application's stream.
pub struct Answer<'a> {
    pub applications: &'a mut Applications,
    pub holdings: &'a mut Holdings,
    pub stream: u64,
    pub now: u64,
}

impl Answer<'_> {
    /// Acts on the frame's body. Gives the Application if the cloud has rejected it, for those who wait.
    pub fn receive(mut self, body: Body) -> Result<Option<(Application, Failure)>> {
        match body {
            Body::Rejected(why) => return self.reject(why.into()),
            Body::Approved(approved) => self.approve(approved.verbs().collect()),
            Body::Restored(_) => self.start_afresh()?,
            Body::Stale(stale) => self.note_trouble(&stale.reason, stale.seconds),
            body => self.feed(body)?,
        }
        Ok(None)
    }

    fn approve(&mut self, verbs: Vec<Verb>) {
        let Some(application) = self.applications.note_approval(self.stream) else { return };
        if application.follows() && application.subscription.is_none() {
            application.subscription = Some(self.holdings.subscriptions.create(&application.scope));
        }
        let key = application.key();
        if !self.holdings.grants.all().contains_key(&key) {
            while let Room::Instead(least) = room::find(&self.holdings.catalog(), &key.0) {
                self.holdings.grants.make_room(least);
            }
        }
        self.holdings.grants.approve(key, verbs);
    }

    fn reject(&mut self, why: Failure) -> Result<Option<(Application, Failure)>> {
        if !why.is_answer() {
            self.note_trouble(&why.message(), 0);
        }
        let Some(application) = self.applications.end(self.stream) else { return Ok(None) };
        let Application { caller, credential, scope, .. } = &application;
        match (&why, why.code()) {
            (Failure::Answer(_), 401 | 403) => {
                self.holdings
                    .heed(&Refusal { caller, credential, verb: application.verb(), scope, why: &why }, self.now);
            }
            (Failure::Answer(_), _) => self.give_up_scope(&application, &why)?,
            // None of these is a verdict on the caller, so the grant stays.
            (Failure::Unavailable(_) | Failure::CannotImpersonateNode(_) | Failure::Limit(_), _) => {
                self.applications.pause([application.key()])
            }
            (Failure::NotReplicable(_), _) => {
                self.holdings.rejections.note(scope, &why, self.now);
                self.applications.pause([application.key()]);
            }
        }
        Ok(Some((application, why)))
    }

    /// The apiserver's answer is about the scope, whoever asks.
    fn give_up_scope(&mut self, application: &Application, why: &Failure) -> Result<()> {
        let Holdings { grants, subscriptions, rejections, disk } = self.holdings;
        rejections.note(&application.scope, why, self.now);
        // A get fails on a path that a list of the same scope does not take.
        if application.verb() != Some(Verb::Get) || application.follows() {
            grants.withdraw_scope(&application.scope);
        }
        match application.subscription {
            Some(id) if why.code() == 404 => subscriptions.close(id, disk.store()),
            _ => Ok(()),
        }
    }

    /// The cloud has not been able to keep the subscription current for `seconds`.
    fn note_trouble(&mut self, reason: &str, seconds: u64) {
        if let Some(id) = self.applications.open.get(&self.stream).and_then(|it| it.subscription) {
            self.holdings.subscriptions.note_trouble(id, reason, self.now.saturating_sub(seconds));
        }
    }

    fn start_afresh(&mut self) -> Result<()> {
        let Some(Application { scope, .. }) = self.applications.end(self.stream) else { return Ok(()) };
        tracing::warn!(resource = %scope.resource, "the cluster is older than the edge; starting afresh");
        self.applications.cancel_where(|it| it.scope.resource == scope.resource);
        self.holdings.subscriptions.start_afresh(&scope.resource, self.holdings.disk.store())
    }

    fn feed(&mut self, body: Body) -> Result<()> {
        let Some(id) = self.applications.open.get(&self.stream).and_then(|it| it.subscription) else { return Ok(()) };
        match self.holdings.subscriptions.feed(id, body, self.holdings.disk.store(), self.now)? {
            Fed::Applied => {}
            Fed::Reply(reply) => self.applications.frames.push(Frame::new(self.stream, *reply)),
            Fed::BelowFloor => _ = self.applications.cancel(self.stream),
            Fed::OutOfStep => {
                let cancelled = self.applications.cancel(self.stream);
                self.applications.pause(cancelled.map(|it| it.key()));
            }
        }
        Ok(())
    }
}
