//! Turns messages into frames again.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

use super::{CHUNK, MAX_REPEATED, TRANSFERS};
use crate::wire::{self, Body, Chunk, Frame};
use crate::{Malformed, delta, malformed};

/// What one WebSocket message amounts to.
#[derive(Debug, PartialEq)]
pub enum Received {
    Frame(Frame),
    /// It must be acknowledged. The last one brings the frame.
    Chunk(Option<Frame>),
    Ack(u32),
}

/// Who is at the other end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Peer {
    /// Has not been admitted yet.
    Stranger,
    Edge,
    Cloud,
}

impl Peer {
    /// The largest frame that it may send, compressed or not.
    fn limit(self) -> usize {
        match self {
            Peer::Stranger => CHUNK,
            Peer::Edge => wire::MAX_FRAME_TO_CLOUD,
            Peer::Cloud => wire::MAX_FRAME_TO_EDGE,
        }
    }
}

/// The bodies with lists of messages, which can take forty times their size once decoded. No edge sends them.
#[derive(Message)]
struct CloudOnly {
    #[prost(oneof = "CloudOnlyBody", tags = "8, 12, 19, 25")]
    body: Option<CloudOnlyBody>,
}

#[derive(prost::Oneof)]
enum CloudOnlyBody {
    #[prost(bytes = "bytes", tag = "8")]
    Changes(Bytes),
    #[prost(bytes = "bytes", tag = "12")]
    Response(Bytes),
    #[prost(bytes = "bytes", tag = "19")]
    Discovery(Bytes),
    #[prost(bytes = "bytes", tag = "25")]
    Objects(Bytes),
}

/// Puts frames together again.
pub struct Inbox {
    pub peer: Peer,
    partial: HashMap<u32, Vec<u8>>,
    last_repeated: Bytes,
}

impl Inbox {
    pub fn new(peer: Peer) -> Self {
        Self { peer, partial: HashMap::new(), last_repeated: Bytes::new() }
    }

    pub fn receive(&mut self, message: Bytes) -> Result<Received, Malformed> {
        let frame = self.decode(message)?;
        let Some(Body::Chunk(Chunk { transfer, data, last })) = frame.body else {
            return match frame.body {
                Some(Body::Ack(chunks)) => Ok(Received::Ack(chunks)),
                _ => self.unpack(frame).map(Received::Frame),
            };
        };
        let mut bytes = self.partial.remove(&transfer).unwrap_or_default();
        if self.partial.len() >= TRANSFERS {
            return Err(malformed!("more than {TRANSFERS} frames are interleaved"));
        }
        if bytes.len() + data.len() > self.peer.limit() {
            return Err(malformed!("a frame is larger than {} bytes", self.peer.limit()));
        }
        bytes.extend_from_slice(&data);
        if last {
            let frame = self.decode(bytes.into())?;
            return Ok(Received::Chunk(Some(self.unpack(frame)?)));
        }
        self.partial.insert(transfer, bytes);
        Ok(Received::Chunk(None))
    }

    fn unpack(&mut self, frame: Frame) -> Result<Frame, Malformed> {
        match &frame.body {
            Some(Body::Packed(packed)) => self.decode(delta::decode(&[], packed, self.peer.limit())?),
            Some(Body::Repeated(packed)) => {
                self.last_repeated = delta::decode(&self.last_repeated, packed, MAX_REPEATED)?;
                self.decode(self.last_repeated.clone())
            }
            _ => Ok(frame),
        }
    }

    fn decode(&self, bytes: Bytes) -> Result<Frame, Malformed> {
        let garbled = |error| malformed!("a frame is garbled: {error}");
        if self.peer != Peer::Cloud && CloudOnly::decode(bytes.clone()).map_err(garbled)?.body.is_some() {
            return Err(malformed!("only the cloud may send this frame"));
        }
        Frame::decode(bytes).map_err(garbled)
    }
}
