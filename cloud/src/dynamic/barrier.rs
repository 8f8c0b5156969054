//! One barrier: the caller's own read at the apiserver, then a wait for the informer.

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Failure, Passed, Verb};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::application::{Applicant, BarrierQueue, Message, Ticket};
use crate::apiserver::Actor;

/// The edge has stopped waiting by then.
const TIMEOUT: Duration = Duration::from_secs(6);

pub struct Barrier {
    pub applicant: Arc<Applicant>,
    pub actor: Actor,
    pub scope: Scope,
    pub verb: Verb,
    pub wants_progress: bool,
    /// The Application whose changes must reach the edge first.
    pub application: BarrierQueue,
    pub room: OwnedSemaphorePermit,
}

impl Barrier {
    pub async fn pass(self) -> Result<Passed, Failure> {
        let Self { applicant, actor, scope, verb, wants_progress, application, room } = self;
        let pass = async {
            let turn = applicant.barrier_turns.acquire().await;
            let target = applicant.controller.access.probe(&actor, &scope, verb).await?;
            drop(turn);
            let (passed, passing) = oneshot::channel();
            let ticket = Ticket { passed, _room: room };
            let _ = application.send(Box::new(Message::Barrier { target, wants_progress, ticket })).await;
            passing.await.map_err(|_| Failure::unavailable("the subscription has ended"))
        };
        let late = |_| Failure::unavailable("the cloud could not catch up with its apiserver in time");
        tokio::time::timeout(TIMEOUT, pass).await.map_err(late)?
    }
}
