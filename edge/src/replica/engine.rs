//! The replica's one writer: takes a batch of inputs, commits once, and only then lets anyone see the result.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::mux::{Numbers, Side};
use holdfast_proto::wire::{self, Body, Failure, Frame};
use tokio::sync::{oneshot, watch};

use super::applications::Application;
use super::catalog::{Catalog, FeedState, GrantKey, Subscription};
use super::discovery::Discovery;
use super::disk::{persist, withdrawals};
use super::input::{Ask, Command, Input, Outcome};
use super::sync::Applier;
use super::upkeep::Pause;
use crate::store::rows::{EntryKind, SubscriptionId};
use crate::store::{self, Store};

const MAX_WAITING: usize = 1024;
const MAX_OPENAPI_BYTES: u32 = 64 << 20;

pub(super) struct Waiting {
    pub ask: Ask,
    pub readers: Vec<oneshot::Sender<Outcome>>,
}

pub struct Engine {
    pub(super) store: Store,
    /// What the current batch has made of things.
    pub(super) catalog: Catalog,
    /// What is on disk.
    pub(super) durable: Catalog,
    pub(super) published: watch::Sender<Arc<Catalog>>,
    /// Unix time, for people to read. No rule depends on it.
    pub(super) now: u64,

    pub(super) connected: bool,
    numbers: Numbers,
    pub(super) last_subscription: SubscriptionId,
    pub(super) applications: BTreeMap<u64, Application>,
    pub(super) barriers: BTreeMap<u64, Waiting>,
    pub(super) waiting: VecDeque<Waiting>,
    /// Grants, subscriptions and Applications may no longer match.
    pub(super) unsettled: bool,
    /// Grants that the cloud could not renew, until the pause is over.
    pub(super) paused: BTreeSet<GrantKey>,
    pub(super) pause: Pause,
    pub(super) connected_time: Duration,
    /// To be fetched again once the link is up.
    pub(super) to_refetch: BTreeSet<SubscriptionId>,
    pub(super) corrupt: bool,
    pub(super) unsaved_discovery: Option<wire::Discovery>,

    frames: Vec<Frame>,
    pub(super) outcomes: Vec<(Vec<oneshot::Sender<Outcome>>, Outcome)>,
}

impl Engine {
    pub fn new(mut store: Store) -> store::Result<Self> {
        let (mut catalog, lost) = match persist::load(&store) {
            Err(error @ (store::Error::Corrupt(_) | store::Error::Damaged(_))) => {
                tracing::error!(%error, "starting with an empty store");
                store.recreate()?;
                Default::default()
            }
            loaded => loaded?,
        };
        let last_subscription = catalog.subscriptions.keys().chain(&lost).max().copied().unwrap_or_default();
        if !lost.is_empty() {
            tracing::error!(count = lost.len(), "the store is damaged: subscriptions must be fetched again");
            if lost.iter().try_for_each(|&id| store.delete_subscription(id)).and_then(|()| store.commit()).is_err() {
                store.rollback();
            }
        }
        let durable = catalog.clone();
        withdrawals::apply(store.withdrawn.get(), &mut catalog);
        Ok(Self {
            store,
            published: watch::Sender::new(Arc::new(catalog.clone())),
            durable,
            catalog,
            now: 0,
            connected: false,
            numbers: Numbers::of(Side::Edge),
            last_subscription,
            applications: BTreeMap::new(),
            barriers: BTreeMap::new(),
            waiting: VecDeque::new(),
            unsettled: false,
            paused: BTreeSet::new(),
            pause: Pause::default(),
            connected_time: Duration::ZERO,
            to_refetch: BTreeSet::new(),
            corrupt: false,
            unsaved_discovery: None,
            frames: Vec::new(),
            outcomes: Vec::new(),
        })
    }

    pub fn catalog(&self) -> watch::Receiver<Arc<Catalog>> {
        self.published.subscribe()
    }

    pub fn reader(&self) -> store::Reader {
        self.store.reader()
    }

    /// Gives the frames to send on the newest connection.
    pub fn process(&mut self, inputs: impl IntoIterator<Item = Input>, now: u64) -> Vec<Frame> {
        self.now = now;
        let mut kept = Vec::new();
        for input in inputs {
            if let Err(error) = self.handle(input, &mut kept) {
                self.fail(&error);
            }
        }
        if let Err(error) = self.settle().and_then(|()| self.save()) {
            self.fail(&error);
        }
        self.mark_withdrawals();
        if !self.catalog.is_same(&self.published.borrow()) {
            self.published.send_replace(Arc::new(self.catalog.clone()));
        }
        for (readers, outcome) in self.outcomes.drain(..) {
            readers.into_iter().for_each(|reader| _ = reader.send(outcome.clone()));
        }
        kept.into_iter().for_each(|done| _ = done.send(()));
        std::mem::take(&mut self.frames)
    }

    fn handle(&mut self, input: Input, kept: &mut Vec<oneshot::Sender<()>>) -> store::Result<()> {
        match input {
            Input::Connected => self.set_connected(true),
            Input::Disconnected { silent_for } => {
                for subscription in self.catalog.subscriptions.values_mut().filter(|it| it.is_current()) {
                    Arc::make_mut(subscription).head.confirmed = self.now.saturating_sub(silent_for.as_secs());
                }
                self.set_connected(false);
            }
            Input::Frame(Frame { body: Some(Body::Discovery(update)), .. }) => self.note_discovery(update),
            Input::Frame(Frame { stream, body: Some(body) }) => return self.receive(stream, body),
            Input::Frame(_) => {}
            Input::Ask(ask, reader) => self.enqueue(ask, reader),
            Input::Tick(elapsed) => return self.tick(elapsed),
            Input::Damaged(id) => {
                if let Some(subscription) = self.catalog.subscriptions.get(&id)
                    && self.to_refetch.insert(id)
                {
                    tracing::error!(scope = %subscription.scope, "the store is damaged: a subscription must be fetched again");
                    self.unsettled = true;
                }
            }
            Input::Command(keep, done) => {
                kept.push(done);
                return self.keep(keep);
            }
        }
        Ok(())
    }

    fn keep(&mut self, keep: Command) -> store::Result<()> {
        match keep {
            Command::OpenApi { .. } if self.catalog.fault.is_some() => {}
            Command::OpenApi { name, reply } => {
                self.store.put_entry(EntryKind::OpenApi, name.as_bytes(), &reply)?;
                self.store.limit_entries(EntryKind::OpenApi, MAX_OPENAPI_BYTES)?;
            }
            Command::Denied(ask, why) => {
                self.denied(&ask.caller, &ask.credential, Some(ask.verb), &ask.scope, &why.into())
            }
            Command::AllSoFar => {}
            Command::Token(token) => self.add_token(token),
            Command::RetireToken(hash) => self.retire_token(&hash),
            Command::Issued(request, reply) => self.set_issued(request, reply),
            Command::ForgetBoundTo(pods) => self.forget_pods(&pods),
            Command::EraseAll => {
                self.set_connected(false);
                (self.catalog.grants, self.catalog.tokens, self.catalog.issued, self.unsaved_discovery) =
                    Default::default();
                self.catalog.subscriptions.clear();
                self.catalog.discovery = Arc::default();
                // On a full disk, deleting the file works where deleting rows does not.
                self.recreate()?;
            }
        }
        Ok(())
    }

    fn set_connected(&mut self, connected: bool) {
        let streams: Vec<_> = self.applications.keys().copied().collect();
        streams.into_iter().for_each(|stream| _ = self.end_application(stream));
        self.frames.clear();
        let interrupted: Vec<_> =
            std::mem::take(&mut self.barriers).into_values().chain(self.waiting.drain(..)).collect();
        for waiting in interrupted {
            self.answer(waiting, Failure::unavailable("the link to the cloud was lost").into());
        }
        self.paused.clear();
        (self.connected, self.unsettled) = (connected, true);
    }

    fn note_discovery(&mut self, mut update: wire::Discovery) {
        if !update.names.is_empty() {
            for (name, reply) in self.unsaved_discovery.take().unwrap_or_default().changed {
                update.changed.entry(name).or_insert(reply);
            }
            self.unsaved_discovery = Some(update);
        }
    }

    fn enqueue(&mut self, ask: Ask, reader: oneshot::Sender<Outcome>) {
        self.waiting.retain_mut(|waiting| {
            waiting.readers.retain(|reader| !reader.is_closed());
            !waiting.readers.is_empty()
        });
        if let Some(same) = self.waiting.iter_mut().find(|waiting| waiting.ask == ask) {
            return same.readers.push(reader);
        }
        let waiting = Waiting { ask, readers: vec![reader] };
        match self.waiting.len() {
            _ if !self.connected => self.answer(waiting, Failure::unavailable("the link to the cloud is down").into()),
            MAX_WAITING.. => self.answer(waiting, Failure::limit("too many different reads wait for the cloud").into()),
            _ => self.waiting.push_back(waiting),
        }
    }

    pub(super) fn save(&mut self) -> store::Result<()> {
        if self.catalog.fault.is_some() {
            return Ok(());
        }
        if let Some(update) = &self.unsaved_discovery {
            self.catalog.discovery = Discovery::store(&self.store, update)?.into();
        }
        persist::save(&self.store, &self.durable, &self.catalog)?;
        self.store.commit()?;
        self.unsaved_discovery = None;
        self.durable = self.catalog.clone();
        Ok(())
    }

    /// For whoever else opens streams on the engine's connections.
    pub fn numbers(&self) -> Numbers {
        self.numbers.clone()
    }

    pub(super) fn open_stream(&mut self, body: Body) -> u64 {
        let stream = self.numbers.take();
        self.send(stream, body);
        stream
    }

    pub(super) fn send(&mut self, stream: u64, body: Body) {
        self.frames.push(Frame::new(stream, body));
    }

    /// The readers get the outcome once the batch is on disk.
    pub(super) fn answer(&mut self, waiting: Waiting, outcome: Outcome) {
        self.outcomes.push((waiting.readers, outcome));
    }

    pub(super) fn subscription_mut(&mut self, id: SubscriptionId) -> Option<&mut Subscription> {
        self.catalog.subscriptions.get_mut(&id).map(Arc::make_mut)
    }

    pub(super) fn sync(&mut self, id: SubscriptionId) -> Option<Applier<'_>> {
        Some(Applier { store: &self.store, subscription: Arc::make_mut(self.catalog.subscriptions.get_mut(&id)?) })
    }

    pub(super) fn set_following(&mut self, id: SubscriptionId, following: FeedState) {
        let changes = self.catalog.subscriptions.get(&id).is_some_and(|it| it.following != following);
        if changes && let Some(subscription) = self.subscription_mut(id) {
            subscription.following = following;
        }
    }
}
