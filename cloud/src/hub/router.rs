//! Gives each stream that an edge opens to the task that serves it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_common::connection::Stream;
use holdfast_common::mux::kind::weight;
use holdfast_common::relay::tcp::LAST_BYTES;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Body, Failure};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;
use tracing::Instrument;

use super::Hub;
use crate::apiserver::Actor;
use crate::feeds::applicant::{Applicant, BarrierQueue, BarrierSender};
use crate::feeds::application::Application;
use crate::feeds::barrier::{self, Barrier};
use crate::feeds::driver::Driver;
use crate::images::Quota;
use crate::streams::apiserver::Forward;
use crate::streams::permits;

const DISCOVERY_WAIT: Duration = Duration::from_secs(3);

/// What serves one stream. An error is sent to the edge.
type Work = BoxFuture<'static, Result<(), Failure>>;

/// What a barrier needs of its Application.
struct Followed {
    scope: Arc<Scope>,
    barriers: BarrierSender,
}

/// The tasks that serve one edge's streams.
pub struct Router {
    hub: Arc<Hub>,
    applicant: Arc<Applicant>,
    discovery_sent: watch::Receiver<bool>,
    applications: HashMap<u64, Followed>,
    /// Each write that is under way holds a copy.
    writes: Arc<()>,
    /// So does each connection to an exported Service.
    connections: Arc<()>,
    /// Each ends with the number of its stream.
    tasks: JoinSet<u64>,
    /// That of its last request from a backlog.
    last_turn: Option<Instant>,
    /// `None` until it pulls an image.
    quota: Option<Arc<Quota>>,
}

impl Router {
    /// Makes a router whose Applications wait until `discovery_sent` is true.
    pub fn new(hub: Arc<Hub>, applicant: Arc<Applicant>, discovery_sent: watch::Receiver<bool>) -> Self {
        let (applications, writes, connections, tasks) = Default::default();
        Self { hub, applicant, discovery_sent, applications, writes, connections, tasks, last_turn: None, quota: None }
    }

    /// Whether a forwarded write is under way.
    pub fn has_writes(&self) -> bool {
        Arc::strong_count(&self.writes) > 1
    }

    /// Resolves when it has forgotten something that is over.
    pub async fn reap(&mut self) {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => self.forget(ended),
            () = self.applicant.recipient.last_write.expire() => {}
        }
    }

    fn forget(&mut self, ended: Result<u64, JoinError>) {
        match ended {
            Ok(stream) => _ = self.applications.remove(&stream),
            Err(_) => self.applications.retain(|_, it| !it.barriers.is_closed()),
        }
    }

    /// Starts the task that serves a stream, which its first frame chooses, or rejects the stream.
    pub fn route(&mut self, stream: Stream, first: Body) {
        // An edge that opens streams without pause must not keep the ended ones from being forgotten.
        while let Some(ended) = self.tasks.try_join_next() {
            self.forget(ended);
        }
        let (stream, weight) = (Arc::new(stream), weight(&first));
        let grace = matches!(first, Body::Connect(_)).then_some(LAST_BYTES);
        let work = match first {
            Body::Application(application) => self.apply(stream.clone(), application),
            Body::Barrier(barrier) => self.barrier(stream.clone(), barrier, weight),
            Body::Connect(connect) => Ok(self.connect(stream.clone(), connect)),
            Body::Deliver(to) => Ok(self.deliver(stream.clone(), to)),
            Body::Permits(permits) => self.check_permits(permits),
            Body::Pull(pull) => Ok(self.pull(stream.clone(), pull)),
            Body::Request(request) => self.forward(stream.clone(), request),
            _ => Err(Failure::unavailable("the cloud serves no such stream")),
        };
        let span = tracing::info_span!("stream", number = stream.number());
        match work {
            Ok(work) => _ = self.tasks.spawn(serve(stream, work, grace).instrument(span)),
            Err(why) => stream.reject(why),
        }
    }

    fn apply(&mut self, stream: Arc<Stream>, mut application: wire::Application) -> Result<Work, Failure> {
        let (hub, applicant, discovery_sent) = (self.hub.clone(), self.applicant.clone(), self.discovery_sent.clone());
        let credential = application.credential.take();
        let mut application = Application::new(application, applicant.recipient.clone())?;
        let actor = Actor::of(&applicant.identity, credential)?;
        let queued_barriers = BarrierQueue::default();
        let barriers = queued_barriers.sender(application.wake.clone());
        self.applications.insert(stream.number(), Followed { scope: application.scope.clone(), barriers });
        let work = async move {
            Box::pin(await_discovery(&hub, discovery_sent)).await?;
            let is_kubelet = matches!(actor, Actor::Kubelet(_));
            let end = Driver::new(&applicant, &stream, actor, queued_barriers).run(&mut application).await;
            if let Some(why) = end.as_ref().err().filter(|why| is_news(why, is_kubelet)) {
                hub.reporter.rejected(&applicant.identity.name, &application.scope, why);
            }
            end
        };
        Ok(work.boxed())
    }

    fn barrier(&self, stream: Arc<Stream>, mut barrier: wire::Barrier, weight: usize) -> Result<Work, Failure> {
        let followed = self.applications.get(&barrier.application).ok_or_else(barrier::orphaned)?;
        let credential = barrier.credential.take();
        let barrier = Barrier::new(barrier, &followed.scope)?;
        let actor = Actor::of(&self.applicant.identity, credential)?;
        let (applicant, application) = (self.applicant.clone(), followed.barriers.clone());
        let work = async move {
            let passed = applicant.pass(barrier, weight, &actor, &application).await?;
            stream.send(Body::Passed(passed)).await?;
            Ok(())
        };
        Ok(work.boxed())
    }

    fn check_permits(&self, wire::Permits { credential, attributes }: wire::Permits) -> Result<Work, Failure> {
        let (actor, applicant) = (Actor::of(&self.applicant.identity, credential)?, self.applicant.clone());
        Ok(async move { permits::check(&applicant, &actor, &attributes).await }.boxed())
    }

    fn connect(&self, stream: Arc<Stream>, connect: wire::Connect) -> Work {
        let (hub, edge) = (self.hub.clone(), self.applicant.identity.clone());
        let (open, counted) = (Arc::strong_count(&self.connections) - 1, self.connections.clone());
        let work = async move {
            let _counted = counted;
            hub.exports.serve(&edge.name, open, connect, &stream).await
        };
        work.boxed()
    }

    fn deliver(&self, stream: Arc<Stream>, to: wire::Deliver) -> Work {
        let (hub, edge) = (self.hub.clone(), self.applicant.identity.clone());
        async move { hub.messages.serve(&hub.exports, &edge.name, to, stream).await }.boxed()
    }

    fn pull(&mut self, stream: Arc<Stream>, pull: wire::Pull) -> Work {
        let (hub, edge) = (self.hub.clone(), self.applicant.identity.clone());
        let quota = self.quota.get_or_insert_with(|| Quota::new(&edge.name)).clone();
        async move { hub.images.serve(&edge, quota, pull, &stream).await }.boxed()
    }

    /// An edge has one turn at a time, so that it cannot take those of the others.
    fn take_turn(&mut self) -> Result<Instant, Failure> {
        if self.last_turn.is_some_and(|turn| turn > Instant::now()) {
            return Err(Failure::limit("a backlog is sent one request at a time"));
        }
        Ok(*self.last_turn.insert(self.hub.backlog.turn(Instant::now())?))
    }

    fn forward(&mut self, stream: Arc<Stream>, mut request: wire::Request) -> Result<Work, Failure> {
        if self.hub.draining.is_cancelled() {
            return Err(Failure::unavailable("this cloud replica is shutting down"));
        }
        if request.streamed != request.upgrade.is_some() {
            return Err(Failure::answer(Status::bad_request(
                "a request is streamed if it is an upgrade, and only then",
            )));
        }
        let actor = Actor::of(&self.applicant.identity, request.credential.take())?;
        let turn = request.has_waited.then(|| self.take_turn()).transpose()?;
        let recipient = &self.applicant.recipient;
        let echoes = request.is_echoed();
        if echoes {
            recipient.last_write.set(stream.number(), &request);
        }
        let forward = Forward { api: self.hub.api.clone(), actor, echo_base: echoes.then(|| request.body.clone()) };
        let write = (!request.is_read() && !request.streamed).then(|| self.writes.clone());
        let work = async move {
            let _write = write;
            if let Some(turn) = turn {
                tokio::time::sleep_until(turn).await;
            }
            forward.run(request, &stream).await
        };
        Ok(work.boxed())
    }
}

/// The work is dropped as soon as the edge cancels its stream, or `grace` after that.
async fn serve(stream: Arc<Stream>, work: Work, grace: Option<Duration>) -> u64 {
    let cancelled = async {
        stream.broken().await;
        if let Some(grace) = grace {
            Box::pin(tokio::time::sleep(grace)).await;
        }
    };
    tokio::select! {
        biased;
        () = cancelled => {}
        end = work => if let Err(why) = end {
            tracing::debug!(code = why.code(), "a stream is rejected");
            stream.reject(why);
        },
    }
    stream.number()
}

/// An edge must have discovery before any other answer.
async fn await_discovery(hub: &Hub, mut is_sent: watch::Receiver<bool>) -> Result<(), Failure> {
    let mut discovery = hub.discovery.clone();
    if tokio::time::timeout(DISCOVERY_WAIT, discovery.wait_for(Option::is_some)).await.is_err() {
        return Err(Failure::unavailable("the cloud cannot read discovery from its apiserver"));
    }
    let _ = is_sent.wait_for(|&is_sent| is_sent).await;
    Ok(())
}

/// Whether the cluster's admin should hear of a rejected Application.
fn is_news(why: &Failure, is_kubelet: bool) -> bool {
    match why {
        // A node loses its rights with each pod that ends.
        Failure::Answer(_) => !is_kubelet,
        Failure::Unavailable(_) => false,
        Failure::CannotImpersonateNode(_) | Failure::NotReplicable(_) | Failure::Limit(_) => true,
    }
}
