//! Gives each stream that an edge opens to the task that serves it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::Stream;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Body, Failure};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, JoinSet};

use super::Hub;
use crate::apiserver::{Actor, CANNOT_IMPERSONATE};
use crate::dynamic::application::{Applicant, Application, BarrierQueue, MAY_NOT_INFORM};
use crate::dynamic::barrier::Barrier;
use crate::proxy::Forward;

const DISCOVERY_WAIT: Duration = Duration::from_secs(3);

/// What a barrier needs of its Application.
struct Followed {
    scope: Arc<Scope>,
    barriers: BarrierQueue,
}

pub struct Router {
    hub: Arc<Hub>,
    applicant: Arc<Applicant>,
    discovery_sent: watch::Receiver<bool>,
    applications: HashMap<u64, Followed>,
    /// Each write that is under way holds a copy.
    writes: Arc<()>,
    /// Each ends with the number of its stream.
    tasks: JoinSet<u64>,
}

impl Router {
    pub fn new(hub: Arc<Hub>, applicant: Arc<Applicant>, discovery_sent: watch::Receiver<bool>) -> Self {
        let (applications, writes, tasks) = Default::default();
        Self { hub, applicant, discovery_sent, applications, writes, tasks }
    }

    pub fn has_writes(&self) -> bool {
        Arc::strong_count(&self.writes) > 1
    }

    /// Resolves when a stream's task has ended.
    pub async fn reap(&mut self) {
        match self.tasks.join_next().await {
            Some(ended) => self.forget(ended),
            None => std::future::pending().await,
        }
    }

    fn forget(&mut self, ended: Result<u64, JoinError>) {
        match ended {
            Ok(stream) => _ = self.applications.remove(&stream),
            Err(_) => self.applications.retain(|_, it| !it.barriers.is_closed()),
        }
    }

    pub fn route(&mut self, stream: Stream, first: Body) {
        // An edge that opens streams without pause must not keep the ended ones from being forgotten.
        while let Some(ended) = self.tasks.try_join_next() {
            self.forget(ended);
        }
        let number = stream.number();
        match first {
            Body::Application(application) => {
                let work = self.apply(number, application);
                self.spawn(stream, work);
            }
            Body::Barrier(barrier) => self.spawn(stream, self.barrier(barrier)),
            Body::Request(request) => self.spawn(stream, self.forward(request)),
            _ => stream.reject(Failure::unavailable("the cloud serves no such stream")),
        }
    }

    /// The work is dropped as soon as the edge cancels its stream.
    fn spawn(&mut self, stream: Stream, work: Result<impl Work, Failure>) {
        let work = match work {
            Ok(work) => work,
            Err(why) => return stream.reject(why),
        };
        self.tasks.spawn(async move {
            let outcome = tokio::select! {
                biased;
                _ = stream.broken() => Ok(()),
                outcome = Box::pin(work.run(&stream)) => outcome,
            };
            let number = stream.number();
            if let Err(why) = outcome {
                stream.reject(why);
            }
            number
        });
    }

    fn apply(&mut self, stream: u64, application: wire::Application) -> Result<Applying, Failure> {
        let verb = application.verb.map(|_| application.verb());
        let granted = wire::Verb::ALL.into_iter().filter(|verb| application.granted().any(|it| it == *verb)).collect();
        let scope = Arc::new(scope(application.scope)?);
        let actor = Actor::of(&self.applicant.identity, application.credential)?;
        let (barriers, arrivals) = mpsc::channel(2 * wire::MAX_BARRIERS);
        self.applications.insert(stream, Followed { scope: scope.clone(), barriers });
        Ok(Applying {
            hub: self.hub.clone(),
            discovery_sent: self.discovery_sent.clone(),
            applicant: self.applicant.clone(),
            actor,
            scope,
            granted,
            verb,
            held: application.held,
            arrivals,
        })
    }

    fn barrier(&self, barrier: wire::Barrier) -> Result<Barrier, Failure> {
        let Followed { scope: followed, barriers } = self
            .applications
            .get(&barrier.application)
            .ok_or_else(|| Failure::unavailable("the subscription has ended"))?;
        let room = self.applicant.room(holdfast_common::mux::kind::weight(&Body::Barrier(barrier.clone())) + 512)?;
        let (verb, scope) = (barrier.verb(), scope(barrier.scope)?);
        // A subscription with selectors also answers a get of an object that it holds.
        if !(followed.covers(&scope) || (scope.single().is_some() && followed.may_hold(&scope))) {
            return Err(Failure::answer(Status::bad_request(format!("{scope} is outside {followed}"))));
        }
        Ok(Barrier {
            applicant: self.applicant.clone(),
            verb,
            wants_progress: barrier.version > 0,
            actor: Actor::of(&self.applicant.identity, barrier.credential)?,
            scope,
            application: barriers.clone(),
            room,
        })
    }

    fn forward(&self, mut request: wire::Request) -> Result<Forwarding, Failure> {
        if self.hub.draining.is_cancelled() {
            return Err(Failure::unavailable("this cloud replica is shutting down"));
        }
        if request.streamed {
            return Err(Failure::answer(Status::bad_request("the cloud forwards no streamed request")));
        }
        let actor = Actor::of(&self.applicant.identity, request.credential.take())?;
        let _write = (!request.is_read()).then(|| self.writes.clone());
        Ok(Forwarding { forward: Forward { api: self.hub.api.clone(), actor }, request, _write })
    }
}

/// What serves one stream. An error is sent to the edge.
trait Work: Send + 'static {
    fn run(self, stream: &Stream) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl Work for Barrier {
    async fn run(self, stream: &Stream) -> Result<(), Failure> {
        stream.send(Body::Passed(self.pass().await?)).await?;
        Ok(())
    }
}

struct Forwarding {
    forward: Forward,
    request: wire::Request,
    _write: Option<Arc<()>>,
}

impl Work for Forwarding {
    async fn run(self, stream: &Stream) -> Result<(), Failure> {
        let _write = self._write;
        self.forward.run(self.request, stream).await
    }
}

struct Applying {
    hub: Arc<Hub>,
    discovery_sent: watch::Receiver<bool>,
    applicant: Arc<Applicant>,
    actor: Actor,
    scope: Arc<Scope>,
    granted: Vec<wire::Verb>,
    verb: Option<wire::Verb>,
    held: Option<wire::Held>,
    arrivals: mpsc::Receiver<Box<crate::dynamic::application::Message>>,
}

impl Work for Applying {
    async fn run(self, stream: &Stream) -> Result<(), Failure> {
        let Self { hub, discovery_sent, applicant, actor, scope, granted, verb, held, arrivals } = self;
        Box::pin(await_discovery(&hub, discovery_sent)).await?;
        let (identity, is_kubelet) = (applicant.identity.clone(), matches!(actor, Actor::Kubelet(_)));
        let run = Application { applicant, stream, actor, scope: scope.clone(), granted }.run(verb, held, arrivals);
        run.await.inspect_err(|why| {
            if is_news(why, is_kubelet) {
                hub.reporter.rejected(&identity.name, &scope, why);
            }
        })
    }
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
        Failure::Unavailable(_) if why.message().starts_with(MAY_NOT_INFORM) => true,
        Failure::Unavailable(_) => is_kubelet && why.message().contains(CANNOT_IMPERSONATE),
        Failure::NotReplicable(_) | Failure::Limit(_) => true,
    }
}

fn scope(scope: Option<wire::Scope>) -> Result<Scope, Failure> {
    Scope::try_from(scope.unwrap_or_default()).map_err(|why| Failure::answer(Status::bad_request(why.0)))
}
