//! The last Events that have reached the cluster through this edge. A repeat names only what has changed, so offline it
//! needs one of these to make a whole Event of.

use std::collections::VecDeque;

use holdfast_replica::auth::Caller;
use prost::Message;

use crate::objects::Event;

const MAX_EVENTS: usize = 64;
const MAX_BYTES_OF_ONE: usize = 4 << 10;

#[derive(Default)]
pub struct Recent(VecDeque<(Caller, Event)>);

fn is_called(event: &Event, namespace: &str, name: &str) -> bool {
    event.metadata.namespace == namespace && event.metadata.name == name
}

impl Recent {
    pub fn remember(&mut self, writer: &Caller, event: &Event) {
        self.0.retain(|(_, it)| !is_called(it, &event.metadata.namespace, &event.metadata.name));
        if event.encoded_len() <= MAX_BYTES_OF_ONE {
            self.0.truncate(MAX_EVENTS - 1);
            self.0.push_front((writer.clone(), event.clone()));
        }
    }

    pub fn find(&self, writer: &Caller, namespace: &str, name: &str) -> Option<Event> {
        self.0.iter().find(|(caller, it)| caller == writer && is_called(it, namespace, name)).map(|it| it.1.clone())
    }
}
