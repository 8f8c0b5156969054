//! The Applications that are open on the current connection, and the frames that wait to be sent on it.

pub mod answers;
mod pause;
pub mod renewal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::mux::{Numbers, Side};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{self, Body, Credential, Empty, Frame, Verb};

use self::pause::Pause;
use super::catalog::GrantKey;
use super::grants::Withdrawal;
use super::holdings::Holdings;
use crate::auth::Caller;
use crate::store::Result;
use crate::store::rows::SubscriptionId;

/// What an Application asks for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wants {
    /// The scope's objects, and access to them.
    Objects,
    /// Another subscription has the objects.
    Access,
}

/// How far an Application has come.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// For a read with this verb.
    Asked(Verb),
    /// For a grant that the edge has.
    Renewing,
    Approved,
}

/// An open request to follow a scope for a caller.
pub struct Application {
    pub caller: Caller,
    pub scope: Arc<Scope>,
    pub credential: Credential,
    pub wants: Wants,
    pub stage: Stage,
    /// If it wants objects. A new one is made only once it is approved.
    pub subscription: Option<SubscriptionId>,
}

impl Application {
    /// Gives the key of the grant that it asks for.
    pub fn key(&self) -> GrantKey {
        (self.caller.clone(), self.scope.clone())
    }

    /// Whether it asks for the objects, and not only for access.
    pub fn follows(&self) -> bool {
        self.wants == Wants::Objects
    }

    /// Whether the cloud has approved it.
    pub fn is_approved(&self) -> bool {
        self.stage == Stage::Approved
    }

    /// Gives the verb of the read that waits for its approval, if one does.
    pub fn verb(&self) -> Option<Verb> {
        if let Stage::Asked(verb) = self.stage { Some(verb) } else { None }
    }

    fn is_ended_by(&self, withdrawal: &Withdrawal) -> bool {
        match withdrawal {
            // One that a read waits for gets an answer of its own.
            Withdrawal::Gone(keys) => self.verb().is_none() && keys.contains(&self.key()),
            Withdrawal::InDoubt(caller, resource) => {
                self.caller == *caller && resource.as_ref().is_none_or(|it| self.scope.resource == *it)
            }
        }
    }
}

/// The open Applications, and the frames that wait to be sent.
pub struct Applications {
    is_connected: bool,
    numbers: Numbers,
    frames: Vec<Frame>,
    /// By stream.
    open: BTreeMap<u64, Application>,
    /// Grants that the cloud could not renew. They are left alone until the pause is over.
    paused: BTreeSet<GrantKey>,
    pause: Pause,
    /// One has ended or been approved, or one more may be opened.
    has_changed: bool,
    /// The subscriptions of those that have ended.
    unfollowed: Vec<SubscriptionId>,
}

impl Default for Applications {
    fn default() -> Self {
        let (frames, open, paused, pause, unfollowed) = Default::default();
        let numbers = Numbers::of(Side::Edge);
        Self { is_connected: false, numbers, frames, open, paused, pause, has_changed: false, unfollowed }
    }
}

impl Applications {
    /// Whether the link is up.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Gives the source of stream numbers. Its copies count together.
    pub fn numbers(&self) -> Numbers {
        self.numbers.clone()
    }

    /// Gives each open Application with its stream.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Application)> {
        self.open.iter().map(|(stream, application)| (*stream, application))
    }

    /// Gives the open Applications.
    pub fn values(&self) -> impl Iterator<Item = &Application> {
        self.open.values()
    }

    /// Whether one has ended or been approved since the last call, or one more may be opened.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Gives the subscriptions of the Applications that have ended since the last call.
    pub fn take_unfollowed(&mut self) -> Vec<SubscriptionId> {
        std::mem::take(&mut self.unfollowed)
    }

    /// Gives the frames that wait to be sent, and forgets them.
    pub fn take_frames(&mut self) -> Vec<Frame> {
        std::mem::take(&mut self.frames)
    }

    /// Notes that the link has come up or gone down. Nothing of one connection lasts into the next.
    pub fn set_connected(&mut self, is_connected: bool) {
        self.cancel_where(|_| true);
        self.frames.clear();
        self.resume(|_| true);
        self.is_connected = is_connected;
    }

    /// Opens an Application for a grant. `stage` is one of the two that an Application starts in.
    pub fn open(
        &mut self,
        key: GrantKey,
        credential: Credential,
        stage: Stage,
        wants: Wants,
        holdings: &mut Holdings,
    ) -> Result<()> {
        let Holdings { grants, subscriptions, disk, .. } = holdings;
        let granted = grants.all().get(&key).iter().flat_map(|grant| &grant.verbs).map(|&verb| verb.into()).collect();
        let (caller, scope) = key;
        let (subscription, held) = match wants {
            Wants::Objects => (subscriptions.exactly(&scope), Some(subscriptions.held(&scope, disk.store())?)),
            Wants::Access => (None, None),
        };
        let application = Application { caller, scope, credential, wants, stage, subscription };
        let stream = self.open_stream(Body::Application(wire::Application {
            scope: Some((&*application.scope).into()),
            credential: Some(application.credential.clone()),
            verb: application.verb().map(Into::into),
            held,
            granted,
        }));
        self.open.insert(stream, application);
        Ok(())
    }

    /// Queues the first frame of a new stream, and gives the stream's number.
    pub fn open_stream(&mut self, first: Body) -> u64 {
        let stream = self.numbers.take();
        self.frames.push(Frame::new(stream, first));
        stream
    }

    /// `None` if it has ended meanwhile.
    fn note_approval(&mut self, stream: u64) -> Option<&mut Application> {
        let application = self.open.get_mut(&stream)?;
        self.has_changed |= !application.is_approved();
        application.stage = Stage::Approved;
        Some(application)
    }

    /// Forgets an Application that the cloud knows to be over.
    fn end(&mut self, stream: u64) -> Option<Application> {
        let application = self.open.remove(&stream)?;
        self.has_changed = true;
        self.unfollowed.extend(application.subscription);
        Some(application)
    }

    fn cancel(&mut self, stream: u64) -> Option<Application> {
        self.frames.push(Frame::new(stream, Body::Cancel(Empty {})));
        self.end(stream)
    }

    /// Cancels the Applications for which `is_doomed` holds. One whose grant stays is opened again by [`renewal`].
    pub fn cancel_where(&mut self, is_doomed: impl Fn(&Application) -> bool) {
        let streams: Vec<_> = self.iter().filter(|(_, it)| is_doomed(it)).map(|(stream, _)| stream).collect();
        for stream in streams {
            self.cancel(stream);
        }
    }

    /// Cancels the Applications that a withdrawal ends.
    pub fn heed(&mut self, withdrawal: &Withdrawal) {
        self.cancel_where(|application| application.is_ended_by(withdrawal));
    }

    /// Starts the pause unless it is running. `keys` are not renewed before it is over.
    pub fn pause(&mut self, keys: impl IntoIterator<Item = GrantKey>) {
        self.paused.extend(keys);
        self.pause.start();
    }

    /// Whether the pause after a failure is running.
    pub fn is_pausing(&self) -> bool {
        self.pause.is_running()
    }

    /// Lets the grants of some scopes be renewed now.
    pub fn resume(&mut self, wanted: impl Fn(&Scope) -> bool) {
        self.paused.retain(|(_, scope)| !wanted(scope));
        self.has_changed = true;
    }

    /// Counts the pause down, and lets all grants be renewed when it ends.
    pub fn pass_time(&mut self, elapsed: Duration) {
        if self.pause.pass(elapsed) {
            self.resume(|_| true);
        }
    }
}
