//! The streams of one connection: a task for each, within the edge's limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Body, Failure, Frame, MAX_APPLICATIONS, MAX_BARRIERS, MAX_REQUESTS, REPLY_WINDOW};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use super::Hub;
use crate::apiserver::{Actor, CANNOT_IMPERSONATE};
use crate::dynamic::application::{Applicant, Application, Inbox, MAY_NOT_INFORM, Message};
use crate::dynamic::barrier::Barrier;
use crate::proxy::Forward;

/// How many bytes of an edge's frames its open streams may hold.
const MAX_HELD_BYTES: usize = 16 << 20;
/// What a selector's term or value takes once it is parsed.
const TERM_BYTES: usize = 512;
const DISCOVERY_WAIT: Duration = Duration::from_secs(3);

enum Role {
    Application { inbox: Inbox, scope: Arc<Scope> },
    Barrier,
    Request { credit: Arc<Semaphore>, is_write: bool },
}

struct Stream {
    role: Role,
    task: AbortHandle,
    bytes: usize,
}

#[derive(Default)]
struct Usage {
    applications: usize,
    barriers: usize,
    requests: usize,
    bytes: usize,
}

impl Usage {
    fn of(&mut self, role: &Role) -> (&mut usize, usize, &'static str) {
        match role {
            Role::Application { .. } => (&mut self.applications, MAX_APPLICATIONS, "Applications"),
            Role::Barrier => (&mut self.barriers, MAX_BARRIERS, "barriers"),
            Role::Request { .. } => (&mut self.requests, MAX_REQUESTS, "forwarded requests"),
        }
    }
}

pub struct Streams {
    hub: Arc<Hub>,
    applicant: Arc<Applicant>,
    discovery_sent: watch::Receiver<bool>,
    open: HashMap<u64, Stream>,
    tasks: JoinSet<u64>,
    usage: Usage,
    /// For what has been handed to an Application, which may be too busy to take it.
    handed_bytes: Arc<Semaphore>,
}

impl Streams {
    pub fn new(hub: Arc<Hub>, applicant: Arc<Applicant>, discovery_sent: watch::Receiver<bool>) -> Self {
        Self {
            hub,
            applicant,
            discovery_sent,
            handed_bytes: Arc::new(Semaphore::new(MAX_HELD_BYTES)),
            open: HashMap::new(),
            tasks: JoinSet::new(),
            usage: Usage::default(),
        }
    }

    pub fn has_writes(&self) -> bool {
        self.open.values().any(|stream| matches!(stream.role, Role::Request { is_write: true, .. }))
    }

    /// Resolves when a stream's task has ended.
    pub async fn reap(&mut self) {
        match self.tasks.join_next().await {
            Some(Ok(id)) => self.close(id),
            Some(Err(_)) => {}
            None => std::future::pending().await,
        }
    }

    pub fn receive(&mut self, frame: Frame) {
        while let Some(ended) = self.tasks.try_join_next() {
            ended.into_iter().for_each(|id| self.close(id));
        }
        let Frame { stream: id, body: Some(body) } = frame else { return };
        if let Err(why) = self.dispatch(id, body) {
            self.close(id);
            self.applicant.sender.post(id, Body::Rejected(why.into()));
        }
    }

    fn dispatch(&mut self, id: u64, body: Body) -> Result<(), Failure> {
        let bytes = weight(&body);
        let tell = |inbox: &Inbox, message| {
            inbox.try_send(Box::new(message)).map_err(|_| Failure::limit("too many frames wait for this Application"))
        };
        match (body, self.open.get_mut(&id).map(|stream| &mut stream.role)) {
            (Body::Application(application), None) => self.apply(id, bytes, application)?,
            (Body::Barrier(barrier), None) => self.barrier(id, bytes, barrier)?,
            (Body::Request(request), None) => self.forward(id, bytes, request)?,
            (Body::Cancel(_), _) => self.close(id),
            (Body::Held(held), Some(Role::Application { inbox, .. })) => tell(inbox, Message::Held(held))?,
            (Body::Inventory(inventory), Some(Role::Application { inbox, .. })) => {
                tell(inbox, Message::Inventory(inventory, room(&self.handed_bytes, bytes)?))?;
            }
            (Body::Credit(bytes), _) if id == 0 => self.applicant.window.credit(bytes),
            (Body::Credit(bytes), Some(Role::Request { credit, .. })) => {
                credit.add_permits((bytes as usize).min(REPLY_WINDOW.saturating_sub(credit.available_permits())));
            }
            _ => {}
        }
        Ok(())
    }

    fn apply(&mut self, id: u64, bytes: usize, application: wire::Application) -> Result<(), Failure> {
        let verb = application.verb.map(|_| application.verb());
        let granted = wire::Verb::ALL.into_iter().filter(|verb| application.granted().any(|it| it == *verb)).collect();
        let scope = Arc::new(scope(application.scope)?);
        let actor = Actor::of(&self.applicant.identity, application.credential)?;
        let (inbox, messages) = mpsc::channel(2 * MAX_BARRIERS);
        let (hub, applicant, mut discovery_sent) =
            (self.hub.clone(), self.applicant.clone(), self.discovery_sent.clone());
        self.spawn(id, Role::Application { inbox, scope: scope.clone() }, bytes, async move {
            if hub.discovery.borrow().is_none() {
                let mut discovery = hub.discovery.clone();
                let read =
                    Box::pin(tokio::time::timeout(DISCOVERY_WAIT, discovery.wait_for(Option::is_some))).await.is_ok();
                read.then_some(())
                    .ok_or_else(|| Failure::unavailable("the cloud cannot read discovery from its apiserver"))?;
            }
            let _ = discovery_sent.wait_for(|&sent| sent).await;
            let (identity, is_kubelet) = (applicant.identity.clone(), matches!(actor, Actor::Kubelet(_)));
            let run = Application { applicant, stream: id, actor, scope: scope.clone(), granted }.run(
                verb,
                application.held,
                messages,
            );
            run.await.inspect_err(|why| {
                // A node loses its rights with each pod that ends, which is no news to the admin.
                let is_news = match why {
                    Failure::Answer(_) => !is_kubelet,
                    Failure::Unavailable(_) if why.message().starts_with(MAY_NOT_INFORM) => true,
                    Failure::Unavailable(_) => is_kubelet && why.message().contains(CANNOT_IMPERSONATE),
                    Failure::NotReplicable(_) | Failure::Limit(_) => true,
                };
                if is_news {
                    hub.reporter.rejected(&identity.name, &scope, why);
                }
            })
        })
    }

    fn barrier(&mut self, id: u64, bytes: usize, barrier: wire::Barrier) -> Result<(), Failure> {
        let Some(Role::Application { inbox, scope: followed }) =
            self.open.get(&barrier.application).map(|stream| &stream.role)
        else {
            return Err(Failure::unavailable("the subscription has ended"));
        };
        let (verb, scope) = (barrier.verb(), scope(barrier.scope)?);
        // A subscription with selectors also answers a get of an object that it holds.
        if !(followed.covers(&scope) || (scope.single().is_some() && followed.may_hold(&scope))) {
            return Err(Failure::answer(Status::bad_request(format!("{scope} is outside {followed}"))));
        }
        let barrier = Barrier {
            applicant: self.applicant.clone(),
            stream: id,
            verb,
            wants_progress: barrier.version > 0,
            actor: Actor::of(&self.applicant.identity, barrier.credential)?,
            scope,
            application: inbox.clone(),
            room: room(&self.handed_bytes, bytes + TERM_BYTES)?,
        };
        self.spawn(id, Role::Barrier, bytes, barrier.run())
    }

    fn forward(&mut self, id: u64, bytes: usize, mut request: wire::Request) -> Result<(), Failure> {
        if self.hub.draining.is_cancelled() {
            return Err(Failure::unavailable("this cloud replica is shutting down"));
        }
        let credit = Arc::new(Semaphore::new(REPLY_WINDOW));
        let forward = Forward {
            api: self.hub.api.clone(),
            repeats: request.purpose() == wire::Purpose::Renewal,
            actor: Actor::of(&self.applicant.identity, request.credential.take())?,
            sender: self.applicant.sender.clone(),
            stream: id,
            credit: credit.clone(),
        };
        self.spawn(id, Role::Request { credit, is_write: !request.is_read() }, bytes, forward.run(request))
    }

    fn spawn(
        &mut self,
        id: u64,
        role: Role,
        bytes: usize,
        work: impl Future<Output = Result<(), Failure>> + Send + 'static,
    ) -> Result<(), Failure> {
        if self.usage.bytes + bytes > MAX_HELD_BYTES {
            return Err(Failure::limit(format!("this edge has {MAX_HELD_BYTES} bytes of requests open, its limit")));
        }
        let (count, limit, what) = self.usage.of(&role);
        if *count >= limit {
            return Err(Failure::limit(format!("this edge has {limit} {what} open, its limit")));
        }
        *count += 1;
        self.usage.bytes += bytes;
        let (sender, work) = (self.applicant.sender.clone(), Box::pin(work));
        let task = self.tasks.spawn(async move {
            if let Err(why) = work.await {
                sender.post(id, Body::Rejected(why.into()));
            }
            id
        });
        self.open.insert(id, Stream { role, task, bytes });
        Ok(())
    }

    fn close(&mut self, id: u64) {
        if let Some(Stream { role, task, bytes }) = self.open.remove(&id) {
            task.abort();
            *self.usage.of(&role).0 -= 1;
            self.usage.bytes -= bytes;
        }
    }
}

/// The memory that a frame stands for.
fn weight(body: &Body) -> usize {
    let scope = match body {
        Body::Application(application) => application.scope.as_ref(),
        Body::Barrier(barrier) => barrier.scope.as_ref(),
        _ => None,
    };
    let commas = scope.map_or(0, |it| it.labels.matches(',').count() + it.fields.matches(',').count());
    (body.encoded_len() + commas * TERM_BYTES).min(MAX_HELD_BYTES)
}

fn room(budget: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
    let room = budget.clone().try_acquire_many_owned(bytes as u32);
    room.map_err(|_| Failure::limit("too many inventories and barriers wait for this edge's Applications"))
}

fn scope(scope: Option<wire::Scope>) -> Result<Scope, Failure> {
    Scope::try_from(scope.unwrap_or_default()).map_err(|why| Failure::answer(Status::bad_request(why.0)))
}
