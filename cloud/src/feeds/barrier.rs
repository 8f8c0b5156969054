//! One barrier: the caller's own read at the apiserver, then a wait in its Application's feed.

use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Failure, Verb};

/// The read that an edge wants to answer as freshly as the cluster would.
pub struct Barrier {
    pub scope: Scope,
    pub verb: Verb,
    /// The read names a version, so the edge's must move on even if nothing has changed.
    pub wants_progress: bool,
}

impl Barrier {
    /// Parses a barrier, and checks that its Application can answer the read. `followed` is the scope of its
    /// Application.
    pub fn new(barrier: wire::Barrier, followed: &Scope) -> Result<Self, Failure> {
        let (verb, scope) = (barrier.verb(), barrier.scope.unwrap_or_default().parse()?);
        // A subscription with selectors also answers a get of an object that it holds.
        if !(followed.covers(&scope) || (scope.single().is_some() && followed.may_hold(&scope))) {
            return Err(Failure::answer(Status::bad_request(format!("{scope} is outside {followed}"))));
        }
        Ok(Self { scope, verb, wants_progress: barrier.version > 0 })
    }
}

/// Gives the failure of a barrier whose Application is gone.
pub fn orphaned() -> Failure {
    Failure::unavailable("the subscription has ended")
}
