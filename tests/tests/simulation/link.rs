//! One connection: the real stream layers, chunks and remnants of both sides. The wire is in memory.

use std::collections::VecDeque;
use std::time::Instant;

use holdfast_common::mux::{Mux, Side};
use holdfast_proto::sync::transfer::{Peer, Reassembler, Received, Remnants};
use holdfast_proto::wire::Frame;

use crate::cloud::Session;

pub struct Connection {
    pub replica: usize,
    pub edge: Mux<()>,
    pub cloud: Session,
    /// Frames that are whole, and that the edge has not read yet.
    pub to_edge: VecDeque<Frame>,
    at_edge: Reassembler,
    at_cloud: Reassembler,
    now: Instant,
}

impl Connection {
    pub fn new(edge_name: &'static str, replica: usize, remnants: Remnants) -> Self {
        let edge = Mux::new(Side::Edge);
        let mut at_edge = Reassembler::new(Peer::Cloud);
        let cloud = Session::new(edge_name, &remnants.describe());
        at_edge.remnants = remnants;
        let at_cloud = Reassembler::new(Peer::Edge);
        Self { replica, edge, cloud, to_edge: VecDeque::new(), at_edge, at_cloud, now: Instant::now() }
    }

    pub fn into_remnants(self) -> Remnants {
        self.at_edge.into_remnants()
    }

    /// Moves one message to the cloud. False if there was none.
    pub fn carry_up(&mut self) -> bool {
        let Some((message, _)) = self.edge.pop(self.now).unwrap() else { return false };
        if let Some(frame) = self.cloud.mux.hear(self.at_cloud.receive(message).unwrap(), self.now) {
            self.cloud.receive(frame);
        }
        true
    }

    /// Moves one message to the edge, and says what it was.
    pub fn carry_down(&mut self) -> Option<Carried> {
        let message = self.cloud.pop(self.now)?;
        let remnants = self.at_edge.remnants.describe().len();
        let received = self.at_edge.receive(message).unwrap();
        // The digest would show a frame that got lost, and a new sync would hide that.
        if let Received::Chunk(Some(frame)) = &received {
            assert!(self.cloud.sent.contains(frame), "a frame arrives that was not sent");
        }
        let carried = match received {
            _ if self.at_edge.remnants.describe().len() < remnants => Carried::Resumption,
            Received::Chunk(_) => Carried::Chunk,
            _ => Carried::Other,
        };
        self.to_edge.extend(self.edge.hear(received, self.now));
        Some(carried)
    }
}

pub enum Carried {
    Chunk,
    /// The first chunk of a frame that an earlier connection has begun.
    Resumption,
    Other,
}
