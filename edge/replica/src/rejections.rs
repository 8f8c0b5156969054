//! The cloud's recent rejections, for people to read.

use std::collections::VecDeque;
use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Failure;

use super::catalog::Rejection;

const KEPT: usize = 16;

/// The last few rejections.
#[derive(Default)]
pub struct Rejections(Arc<VecDeque<Rejection>>);

impl Rejections {
    /// Gives them, the newest first.
    pub fn recent(&self) -> Arc<VecDeque<Rejection>> {
        self.0.clone()
    }

    /// Logs a rejection and keeps it. One that repeats is moved to the front, and not logged again.
    pub fn note(&mut self, scope: &Arc<Scope>, why: &Failure, now: u64) {
        let (code, message) = (why.code(), why.message());
        let recent = Arc::make_mut(&mut self.0);
        match recent.iter().position(|it| it.scope == *scope && it.message == message) {
            Some(repeat) => _ = recent.remove(repeat),
            None => tracing::warn!(%scope, code, reason = message, "the cloud has rejected a read"),
        }
        recent.push_front(Rejection { at: now, scope: scope.clone(), code, message });
        recent.truncate(KEPT);
    }
}
