//! The replica: the rules for what the edge holds and who may read it. Only [`handle`] has a thread and a clock.
//!
//! [`engine`] is the one writer. It publishes a [`Catalog`] after each commit, and readers go by that alone, so
//! they never see what is not on disk.

mod answers;
mod applications;
pub mod catalog;
pub mod discovery;
mod disk;
pub mod engine;
mod faults;
mod grants;
pub mod handle;
pub mod input;
pub mod reading;
mod sync;
mod upkeep;

pub use self::catalog::Catalog;
pub use self::handle::Replica;
pub use crate::released::in_replica::*;

/// Leases and events change too often to be worth their traffic. The events of one object are the exception, as
/// `kubectl describe` fails without them.
pub fn is_never_replicated(scope: &holdfast_proto::api::scope::Scope) -> bool {
    match (scope.resource.group.as_str(), scope.resource.plural.as_str()) {
        ("", "events") => scope.fields.required("involvedObject.name").is_none(),
        ("events.k8s.io", "events") | ("coordination.k8s.io", "leases") => true,
        _ => false,
    }
}
