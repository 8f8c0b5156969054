//! The replica's one writer: takes a batch of inputs, commits once, and only then lets anyone see the result.
//!
//! It keeps no rule of its own. It gives each input to the part that it concerns, and passes on what the parts report.

use std::sync::Arc;
use std::time::Duration;

use holdfast_common::mux::Numbers;
use holdfast_proto::wire::{Body, Frame};
use tokio::sync::{oneshot, watch};

use super::applications::answers::Answer;
use super::applications::{Applications, renewal};
use super::catalog::{Catalog, FeedState};
use super::grants::Refusal;
use super::holdings::Holdings;
use super::input::{Ask, Command, Input};
use super::reading::waiters::Waiters;
use super::sync::LogLimits;
use super::upkeep;
use super::view::View;
use crate::store::{self, Result, Store};

const HOUR: Duration = Duration::from_secs(3600);

/// The replica's one writer.
pub struct Engine {
    waiters: Waiters,
    applications: Applications,
    holdings: Holdings,
    view: View,
    published: watch::Sender<Arc<Catalog>>,
    /// Since the last full hour of it.
    connected_time: Duration,
    /// The time that has passed in this batch.
    ticked: Duration,
}

impl Engine {
    /// Loads the store, and publishes the first catalog.
    pub fn new(store: Store) -> Result<Self> {
        let holdings = Holdings::load(store)?;
        let published = watch::Sender::new(Arc::new(holdings.catalog()));
        let (waiters, applications, view, connected_time) = Default::default();
        Ok(Self { waiters, applications, holdings, view, published, connected_time, ticked: Duration::ZERO })
    }

    /// Gives a receiver of the catalogs that it publishes.
    pub fn catalog(&self) -> watch::Receiver<Arc<Catalog>> {
        self.published.subscribe()
    }

    /// Gives a reader of what has been committed.
    pub fn reader(&self) -> store::Reader {
        self.holdings.disk.store().reader()
    }

    /// Gives the source of stream numbers, for whoever else opens streams on the engine's connections.
    pub fn numbers(&self) -> Numbers {
        self.applications.numbers()
    }

    /// Sets how much of its past each subscription keeps.
    pub fn limit_logs(&mut self, limits: LogLimits) {
        self.holdings.subscriptions.log_limits = limits;
    }

    /// Takes in a batch of inputs, commits, and publishes the result. Gives the frames to send on the newest
    /// connection. `now` is the Unix time, for people to read: no rule depends on it.
    pub fn process(&mut self, inputs: impl IntoIterator<Item = Input>, now: u64) -> Vec<Frame> {
        let mut commanders = Vec::new();
        for input in inputs {
            if let Err(error) = self.handle(input, now, &mut commanders) {
                self.fail(&error);
            }
            self.pass_on_reports();
        }
        if let Err(error) = self.settle().and_then(|()| self.update_view()).and_then(|()| self.save()) {
            self.fail(&error);
        }
        self.publish();
        self.waiters.tell_decided();
        for commander in commanders {
            let _ = commander.send(());
        }
        if !self.ticked.is_zero() {
            self.holdings.disk.scrub(std::mem::take(&mut self.ticked));
        }
        self.applications.take_frames()
    }

    fn handle(&mut self, input: Input, now: u64, commanders: &mut Vec<oneshot::Sender<()>>) -> Result<()> {
        match input {
            Input::Connected => self.set_connected(true),
            Input::Disconnected { silent_for } => {
                self.holdings.subscriptions.note_link_lost(now.saturating_sub(silent_for.as_secs()));
                self.set_connected(false);
            }
            Input::Frame(Frame { stream, body: Some(body) }) => self.receive(stream, body, now)?,
            Input::Frame(_) => {}
            Input::Ask(ask, reader) => self.waiters.add(ask, reader, self.applications.is_connected()),
            Input::Tick(elapsed) => self.pass_time(elapsed)?,
            Input::Damaged(id) => self.holdings.subscriptions.report_damage(id),
            Input::Command(command, commander) => {
                commanders.push(commander);
                self.carry_out(command, now)?;
            }
        }
        Ok(())
    }

    fn set_connected(&mut self, is_connected: bool) {
        self.applications.set_connected(is_connected);
        self.waiters.link_lost();
    }

    fn receive(&mut self, stream: u64, body: Body, now: u64) -> Result<()> {
        let Self { waiters, applications, holdings, .. } = self;
        match body {
            Body::Discovery(update) => holdings.disk.note_discovery(update),
            body if waiters.has_barrier(stream) => waiters.end_barrier(stream, body, holdings, now),
            body => {
                if let Some((application, why)) = (Answer { applications, holdings, stream, now }).receive(body)? {
                    waiters.rejected(&application, &why);
                }
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, command: Command, now: u64) -> Result<()> {
        let grants = &mut self.holdings.grants;
        match command {
            Command::OpenApi { name, reply } => self.holdings.disk.keep_openapi(&name, &reply)?,
            Command::Denied(Ask { caller, credential, verb, scope, .. }, why) => {
                let refusal =
                    Refusal { caller: &caller, credential: &credential, verb: Some(verb), scope: &scope, why: &why };
                self.holdings.heed(&refusal, now);
            }
            Command::Derive(derivation) => self.view.go_by(derivation),
            Command::AllSoFar => {}
            Command::Token(token) => grants.add_token(token),
            Command::RetireToken(hash) => grants.tokens.retire(&hash),
            Command::Issued(request, reply) => grants.tokens.set_issued(request, reply),
            Command::ForgetTokensOfPods(uids) => grants.tokens.forget_of_pods(&uids),
            Command::HoldPods(uids) => grants.tokens.hold_pods(uids),
            Command::EraseAll => {
                self.set_connected(false);
                self.holdings.erase()?;
            }
        }
        Ok(())
    }

    fn pass_time(&mut self, elapsed: Duration) -> Result<()> {
        self.ticked += elapsed;
        // Nothing lapses during an outage.
        if self.applications.is_connected() {
            self.connected_time += elapsed;
        }
        while self.connected_time >= HOUR {
            self.connected_time -= HOUR;
            self.holdings.grants.pass_hour(&self.holdings.subscriptions.take_read());
            self.holdings.subscriptions.refetch_closed();
            if self.holdings.disk.is_writable() {
                self.holdings.subscriptions.forget_old_events(self.holdings.disk.store())?;
            }
        }
        self.applications.pass_time(elapsed);
        if let Some(source) = self.view.lagging_source(&self.holdings.subscriptions) {
            self.applications.cancel_where(|application| application.subscription == Some(source));
        }
        if self.holdings.disk.is_writable() || self.applications.is_pausing() { Ok(()) } else { self.repair() }
    }

    /// What one part has done and another must know of before the next input.
    fn pass_on_reports(&mut self) {
        for withdrawal in self.holdings.grants.take_withdrawals() {
            self.applications.heed(&withdrawal);
        }
        for id in self.applications.take_unfollowed() {
            self.holdings.subscriptions.set_feed_state(id, FeedState::NotYet);
        }
    }

    /// Brings grants, subscriptions and Applications in line, and moves the waiting reads on. Each can give the other
    /// more to do, so there is a second round. What is left after that waits for the next batch.
    fn settle(&mut self) -> Result<()> {
        for round in 0..2 {
            let Holdings { grants, subscriptions, .. } = &mut self.holdings;
            if grants.take_changed() | subscriptions.take_changed() | self.applications.take_changed() {
                upkeep::clear_unsupported(&mut self.applications, &mut self.holdings)?;
                self.pass_on_reports();
                if self.applications.is_connected() {
                    renewal::renew(&mut self.applications, &mut self.holdings)?;
                }
            } else if round > 0 {
                break;
            }
            self.waiters.serve(&mut self.applications, &mut self.holdings)?;
        }
        Ok(())
    }

    /// In the same commit as its source, so that no reader sees a change before the view has had its say.
    fn update_view(&mut self) -> Result<()> {
        let Holdings { subscriptions, disk, .. } = &mut self.holdings;
        if disk.is_writable() { self.view.update(subscriptions, disk.store()) } else { Ok(()) }
    }

    fn save(&mut self) -> Result<()> {
        self.holdings.disk.save(self.holdings.catalog())
    }

    fn publish(&mut self) {
        let catalog = self.holdings.catalog();
        // If even this fails, it is tried again with each batch.
        let marked = self.holdings.disk.mark_withdrawals(&catalog);
        if catalog.is_same(&self.published.borrow()) {
            return;
        }
        if let Err(error) = marked {
            tracing::error!(%error, "a withdrawal of access is not on disk, and a restart would undo it");
        }
        self.published.send_replace(Arc::new(catalog));
    }

    /// Goes back to the objects that are on disk. Grants stay as they are: a withdrawal must hold even so.
    fn fail(&mut self, error: &store::Error) {
        let Holdings { subscriptions, disk, .. } = &mut self.holdings;
        if disk.is_writable() && self.published.borrow().fault.is_none() {
            tracing::error!(%error, "cannot write the store; reads are forwarded while the link is up");
        }
        disk.fail(error);
        subscriptions.go_back_to(&disk.durable().subscriptions);
        self.view.lose_track();
        self.applications.cancel_where(|application| application.follows());
        self.applications.pause([]);
        self.waiters.store_failed();
        self.pass_on_reports();
    }

    /// Tries whether the store can be written again.
    fn repair(&mut self) -> Result<()> {
        if self.holdings.disk.is_corrupt() {
            // While the link is down, the intact parts of a corrupt file are all that there is.
            if !self.applications.is_connected() {
                return Ok(());
            }
            self.holdings.subscriptions.forget_objects();
            self.holdings.disk.rebuild()?;
        }
        self.holdings.disk.recover(self.holdings.catalog())?;
        self.applications.resume(|_| true);
        Ok(())
    }
}
