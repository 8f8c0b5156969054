//! The last Events that have reached the cluster through this edge. A repeat names only what has changed, so offline it
//! needs one of these to make a whole Event of.

use std::collections::VecDeque;

use holdfast_replica::auth::Caller;
use prost::Message;

use crate::objects::Event;

const MAX_EVENTS: usize = 64;
const MAX_BYTES_OF_ONE: usize = 4 << 10;

/// The last Events that have arrived, each with its writer, the newest first.
#[derive(Default)]
pub struct Recent(VecDeque<(Caller, Event)>);

fn is_called(event: &Event, namespace: &str, name: &str) -> bool {
    event.metadata.namespace == namespace && event.metadata.name == name
}

impl Recent {
    /// Forgets any earlier copy of an Event, and keeps this one unless it is large.
    pub fn remember(&mut self, writer: &Caller, event: &Event) {
        self.0.retain(|(_, it)| !is_called(it, &event.metadata.namespace, &event.metadata.name));
        if event.encoded_len() <= MAX_BYTES_OF_ONE {
            self.0.truncate(MAX_EVENTS - 1);
            self.0.push_front((writer.clone(), event.clone()));
        }
    }

    /// Gives the Event of this name, if it is this writer's.
    pub fn find(&self, writer: &Caller, namespace: &str, name: &str) -> Option<Event> {
        self.0.iter().find(|(caller, it)| caller == writer && is_called(it, namespace, name)).map(|it| it.1.clone())
    }
}
