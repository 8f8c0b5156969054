//! The callers that an informer of Secrets acts as, since the hub has no right of its own to list them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;

use crate::apiserver::{Actor, ApiServer};

/// After this many refusals the informer fails. Its subscribers then apply again, and each gets its own verdict.
const MAX_TRIES: usize = 8;

/// Whether the hub may have to follow the scope as a caller.
pub fn is_for_callers(scope: &Scope) -> bool {
    scope.resource.is_core("secrets") && scope.opaque().next().is_none()
}

/// Gives the scope of an informer for `scope`. RBAC goes by the namespace and the name, so it has just those.
pub fn informer_scope(scope: &Scope) -> Scope {
    let all = Scope::all(scope.resource.clone(), scope.namespace.as_deref());
    match scope.name() {
        Some(name) => all.named(name),
        None => all,
    }
}

/// The callers that one informer may act as.
pub struct Callers {
    /// For the watch.
    pub watches: ApiServer,
    /// Those of the informer's leases, the most promising first.
    actors: Mutex<VecDeque<Weak<Actor>>>,
}

impl Callers {
    /// Begins with no callers. The informer's watch will go through `watches`.
    pub fn new(watches: ApiServer) -> Self {
        Self { watches, actors: Mutex::default() }
    }

    /// Adds a caller, until what it gives is dropped. Its access has just been checked, so it is tried first.
    pub fn add(&self, actor: &Actor) -> Arc<Actor> {
        let actor = Arc::new(actor.clone());
        let mut actors = self.actors.lock();
        actors.retain(|other| other.strong_count() > 0);
        actors.push_front(Arc::downgrade(&actor));
        actor
    }

    /// Makes a request as one caller after the other, until one is not refused. A node loses its right with its last
    /// pod that uses the Secret, while others still need it.
    pub async fn request<T, F>(&self, send: impl Fn(Actor) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let candidates: Vec<_> = self.actors.lock().iter().filter_map(Weak::upgrade).take(MAX_TRIES).collect();
        for actor in candidates {
            let outcome = send(Actor::clone(&actor)).await;
            if outcome.is_err() {
                self.put_last(&actor);
            }
            if !matches!(&outcome, Err(why) if why.is_answer() && matches!(why.code(), 401 | 403)) {
                return outcome;
            }
        }
        // This ends the informer, also if it has no caller left. One that waited for a new caller would turn that away.
        Err(Failure::answer(Status::forbidden("none of those who follow this Secret may list and watch it")))
    }

    fn put_last(&self, actor: &Arc<Actor>) {
        let mut actors = self.actors.lock();
        actors.retain(|other| other.as_ptr() != Arc::as_ptr(actor));
        actors.push_back(Arc::downgrade(actor));
    }
}
