//! Events that an extension puts into a watch, although the cluster's object has not changed.

use holdfast_proto::api::scope::Scope;
use tokio::sync::broadcast;

/// The type of a replayed event.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    /// No event: a watch of that object alone ends, so that its client asks anew.
    Expired,
}

/// An order to send an event about an object again. It carries no object. Each watch sends the one that its client has,
/// so none is brought back or goes backwards.
#[derive(Debug, Clone)]
pub struct Replay {
    pub event: EventType,
    /// The scope of a get of the object.
    pub object: Scope,
    pub uid: String,
}

/// The receiver from which a watch gets its replays.
pub type Replays = broadcast::Receiver<Replay>;
