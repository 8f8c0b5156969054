//! Carries out an Application's steps: at the apiserver, at its informer and on its stream.

use std::sync::Arc;

use futures::future::OptionFuture;
use holdfast_common::connection::Stream;
use holdfast_common::mux::kind::weight;
use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Body, Failure, Stale, Verb};
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit, watch};
use tokio::time::Instant;

use super::applicant::{Applicant, BarrierQueue, Ticket};
use super::application::{Application, Input, Step};
use super::freshness;
use super::probe::{Extent, Seen};
use crate::apiserver::Actor;
use crate::authz::grant::Verdicts;
use crate::coalescer::{Need, Urgency};
use crate::informers::cache::Target;
use crate::informers::informer::Informer;
use crate::informers::registry::InformerRef;

/// What a frame should weigh on the link: little enough to cross a slow one between two cuts.
const FRAME_ON_LINK: usize = 24 << 10;
const BUDGET: std::ops::RangeInclusive<usize> = (16 << 10)..=(256 << 10);

/// As the answers to a renewal are, if nothing has changed.
const BRIEF: usize = 64;

/// What one Application holds while its steps are carried out: its stream, its informer and its turns.
pub struct Driver<'a> {
    applicant: &'a Applicant,
    stream: &'a Stream,
    actor: Actor,
    barriers: BarrierQueue,
    lease: Option<InformerRef>,
    has_started: bool,
    /// Which shared answer will do for what the edge has last asked, or for the last recheck.
    need: Need,
    recheck: watch::Receiver<()>,
    /// Takes the place of the next `recheck`.
    retry: Option<Instant>,
    /// Kept from a probe to its review, so that the first of many Applications does not wait for the probes of all.
    apiserver_turn: Option<SemaphorePermit<'a>>,
    /// Kept until the frames of that turn have left.
    sync_turn: Option<SemaphorePermit<'a>>,
    /// Kept until the sync that the inventory leads to is over.
    inventory_room: Option<OwnedSemaphorePermit>,
    /// Follows how well the objects compress.
    budget: usize,
}

impl<'a> Driver<'a> {
    /// Sets up the driver of the Application on `stream`, which reads as `actor`.
    pub fn new(applicant: &'a Applicant, stream: &'a Stream, actor: Actor, barriers: BarrierQueue) -> Self {
        Self {
            applicant,
            stream,
            actor,
            barriers,
            lease: None,
            has_started: false,
            need: Need::now(Urgency::Renewal),
            recheck: applicant.recheck.subscribe(),
            retry: None,
            apiserver_turn: None,
            sync_turn: None,
            inventory_room: None,
            budget: 2 * BUDGET.start(),
        }
    }

    /// Carries out the Application's steps until it ends. An error is for the edge.
    pub async fn run(&mut self, application: &mut Application<Ticket>) -> Result<(), Failure> {
        let mut step = application.step(Input::Done);
        let end = loop {
            let next = match step {
                Step::End(end) => break end,
                Step::Wait => self.wait(application).await.map(|input| application.step(input)),
                // These futures are large, and an Application spends its life waiting.
                Step::Turn { is_syncing } => Ok(Box::pin(self.take_feed_turn(application, is_syncing)).await),
                Step::Probe(verb) => {
                    let seen = Box::pin(self.probe(verb, &application.scope, application.wants_objects())).await;
                    Ok(application.step(Input::Probed(seen)))
                }
                Step::FindInformer => Box::pin(self.find_cache(&application.scope, application.may_list_and_watch()))
                    .await
                    .map(|found| application.step(found)),
                step => Box::pin(self.carry_out(step, &application.scope, application.granted()))
                    .await
                    .map(|input| application.step(input)),
            };
            step = next.unwrap_or_else(|why| Step::End(Err(why)));
        };
        self.count(end.as_ref().err());
        end
    }

    async fn carry_out(
        &mut self,
        step: Step<Ticket>,
        scope: &Scope,
        granted: &[Verb],
    ) -> Result<Input<Ticket>, Failure> {
        let backend = &self.applicant.backend;
        match step {
            Step::Review { known } => {
                let _turn = self.take_apiserver_turn().await;
                let asker = self.applicant.asker(&self.actor, self.need);
                let is_renewal = known.is_none() && !self.has_started;
                if is_renewal && Box::pin(backend.access.renews_kubelet(&asker, scope, granted)).await {
                    return Ok(Input::Reviewed(Ok(Verdicts { allowed: granted.into(), undecided: Vec::new() })));
                }
                return Ok(Input::Reviewed(Box::pin(backend.access.verbs(&asker, scope, known, granted)).await));
            }
            Step::ClusterVersion => {
                let _turn = self.take_apiserver_turn().await;
                let lease = self.lease.as_ref().ok_or_else(|| Failure::unavailable("there is no informer"))?;
                return Ok(Input::ClusterAt(Box::pin(lease.informer.cluster_version(self.need)).await));
            }
            Step::Started => self.count(None),
            Step::Send(body) => self.send(*body).await?,
            Step::Stale(doubt) => {
                let (seconds, reason) = (doubt.confirmed.elapsed().as_secs(), doubt.reason.clone());
                self.send(Body::Stale(Stale { seconds, reason })).await?;
            }
            Step::Pass(ticket, passed) => _ = ticket.passed.send(passed),
            Step::RecheckIn(pause) => self.retry = Some(Instant::now() + pause),
            Step::Probe(_) | Step::FindInformer | Step::Turn { .. } | Step::Wait | Step::End(_) => {}
        }
        Ok(Input::Done)
    }

    /// A first page authorises the caller. The rest of a large scope is cheaper to learn beside its informer.
    async fn probe(&mut self, verb: Verb, scope: &Scope, wants_objects: bool) -> Result<Option<Target>, Failure> {
        self.need.urgency = Urgency::ReadWaits;
        self.apiserver_turn = self.take_apiserver_turn().await;
        let Applicant { backend, scan_turn, .. } = self.applicant;
        let version = match backend.probes.probe(&self.actor, scope, verb, Extent::FirstPage).await? {
            Some(Seen { target, extent: Extent::Whole }) => return Ok(Some(target)),
            Some(Seen { target, extent: Extent::FirstPage }) if wants_objects => target.version,
            _ => return Ok(None),
        };
        // An informer that hangs must not keep the edge's turns.
        self.apiserver_turn = None;
        let informer = self.informer(scope, verb == Verb::Watch).await.ok();
        let synced = OptionFuture::from(informer.as_deref().map(Informer::synced)).await;
        self.apiserver_turn = self.take_apiserver_turn().await;
        // Whatever is wrong with the informer is reported later, once the caller's grant has been reviewed.
        if let (Some(informer), Some(Ok(cache))) = (informer, synced)
            && let Some(target) =
                freshness::for_first_sync((&informer, &cache), scope, version, self.need, scan_turn).await
        {
            return Ok(Some(target));
        }
        backend.probes.whole(&self.actor, scope, verb).await
    }

    async fn find_cache(&mut self, scope: &Scope, may_list_and_watch: bool) -> Result<Input<Ticket>, Failure> {
        let informer = self.informer(scope, may_list_and_watch).await?;
        let synced = informer.synced().await;
        if let Some(cache) = synced.as_ref().ok().filter(|_| self.applicant.recipient.filters(scope).is_some()) {
            self.applicant.backend.informers.split(cache).await?;
        }
        Ok(Input::Found(synced))
    }

    /// On a node, an informer may act as a caller that may list and watch.
    async fn informer(&mut self, scope: &Scope, may_list_and_watch: bool) -> Result<Arc<Informer>, Failure> {
        let Applicant { backend, identity, recipient, .. } = self.applicant;
        let all_slices = recipient.filters(scope).map(|_| endpoint_slice::all());
        let scope = all_slices.as_ref().unwrap_or(scope);
        let caller = (identity.may_be_kubelet && may_list_and_watch).then_some(&self.actor);
        let lease = match self.lease.take() {
            Some(lease) => lease,
            None => backend.informers.lease(scope, &identity.name, caller).await?,
        };
        self.barriers.set_informer(&lease.informer);
        Ok(self.lease.insert(lease).informer.clone())
    }

    async fn take_apiserver_turn(&mut self) -> Option<SemaphorePermit<'a>> {
        match self.apiserver_turn.take() {
            Some(turn) => Some(turn),
            None => self.applicant.application_turns.acquire().await.ok(),
        }
    }

    async fn take_feed_turn(&mut self, application: &mut Application<Ticket>, is_syncing: bool) -> Step<Ticket> {
        if is_syncing && self.sync_turn.is_none() {
            self.sync_turn = self.applicant.sync_turns.acquire().await.ok();
        }
        let _scan_turn = self.applicant.scan_turn.acquire().await;
        application.step(Input::Turn { budget: self.budget })
    }

    async fn send(&mut self, body: Body) -> Result<(), Failure> {
        let objects_size = matches!(body, Body::Objects(_)).then(|| body.encoded_len());
        let ends_sync = matches!(body, Body::Commit(_) | Body::Resync(_));
        let is_brief = matches!(body, Body::Approved(_) | Body::Commit(_)) && body.encoded_len() < BRIEF;
        if is_brief && self.need.urgency == Urgency::Renewal && self.applicant.has_many_applications() {
            // The others must get their turn meanwhile, or there would be little to gather.
            self.sync_turn = None;
            self.stream.gather();
        }
        let on_link = self.stream.send(body).await?;
        self.inventory_room.take_if(|_| ends_sync);
        if let Some(size) = objects_size.filter(|_| !self.applicant.was_cut_short) {
            self.budget = (size * FRAME_ON_LINK / on_link.max(1)).clamp(*BUDGET.start(), *BUDGET.end());
        }
        Ok(())
    }

    async fn wait(&mut self, application: &mut Application<Ticket>) -> Result<Input<Ticket>, Failure> {
        self.sync_turn = None;
        let recheck = async {
            match self.retry {
                Some(at) => Box::pin(tokio::time::sleep_until(at)).await,
                None => self.recheck.changed().await.unwrap_or_default(),
            }
        };
        let informer_failed = OptionFuture::from(self.lease.as_ref().map(|lease| lease.informer.failed()));
        Ok(tokio::select! {
            biased;
            () = recheck => {
                // Never an answer from before the last one, which it could undo.
                let Need { since, urgency } = self.applicant.backend.access.recheck.need();
                (self.retry, self.need) = (None, Need { since: since.max(self.need.since), urgency });
                Input::Recheck
            }
            message = self.stream.message() => self.read(*message?)?,
            // One that comes later wakes the Application, and is found at its next wait.
            Some((barrier, seen, ticket)) = async { self.barriers.take() } => {
                application.retain_barriers(|ticket| !ticket.passed.is_closed());
                Input::Barrier(barrier, seen, ticket)
            }
            () = application.wake.notified() => Input::Woken,
            Some(why) = informer_failed => Input::InformerFailed(why),
        })
    }

    fn read(&mut self, message: Body) -> Result<Input<Ticket>, Failure> {
        let bytes = weight(&message);
        Ok(match message {
            Body::ReplicaState(held) => {
                self.need = Need::now(Urgency::Renewal);
                Input::ReplicaState(held)
            }
            Body::Inventory(inventory) => {
                self.inventory_room.get_or_insert(self.applicant.room(bytes)?);
                Input::Inventory(inventory)
            }
            _ => Input::Done,
        })
    }

    /// Each Application counts once: when it starts, or when it ends before that.
    fn count(&mut self, failure: Option<&Failure>) {
        let outcome = match failure {
            None => "approved",
            Some(Failure::Answer(_)) => "denied",
            Some(Failure::NotReplicable(_)) => "not_replicable",
            Some(Failure::Limit(_)) => "limited",
            Some(Failure::Unavailable(_) | Failure::CannotImpersonateNode(_)) => "unavailable",
        };
        if !std::mem::replace(&mut self.has_started, true) {
            self.applicant.backend.metrics.applications.get_or_create(&[("outcome", outcome)]).inc();
        }
    }
}
