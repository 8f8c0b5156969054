//! How frames cross the link: compressed, in chunks, and paced, so that a small frame never waits long behind a
//! large one.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;

use crate::wire::{self, Body, Chunk, Frame};
use crate::{Malformed, delta, malformed};

/// Half a second at 64 kbit/s.
const CHUNK: usize = 4096;
/// The largest WebSocket message.
pub const MAX_MESSAGE: usize = CHUNK + 64;
/// A frame up to this size is sent at once.
const SMALL: usize = 1024;
const WORTH_PACKING: usize = 200;
/// The largest frame that is kept as the base of the next one like it.
const MAX_REPEATED: usize = 2048;
/// How many large frames may be interleaved.
const TRANSFERS: usize = 4;
const MAX_QUEUED: usize = 16_384;
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// How long chunks may queue in the network before fewer are sent.
const TOLERATED_DELAY: Duration = Duration::from_millis(750);
const WINDOW: std::ops::RangeInclusive<usize> = 2..=256;

pub fn encode(frame: &Frame) -> Bytes {
    let plain = frame.encode_to_vec();
    // Changes are compressed already, once for all edges.
    if plain.len() < WORTH_PACKING || matches!(frame.body, Some(Body::Changes(_))) {
        return plain.into();
    }
    let packed = Frame::new(0, Body::Packed(delta::encode(&[], &plain))).encode_to_vec();
    if packed.len() < plain.len() { packed.into() } else { plain.into() }
}

struct Transfer<R> {
    id: u32,
    rest: Bytes,
    receipt: R,
}

/// Encoded frames that wait to be sent. Each has a receipt, which comes back with its last byte. A small frame
/// overtakes a large one, so where order matters, wait for the receipt.
pub struct Outbox<R> {
    small: VecDeque<(Bytes, R)>,
    large: VecDeque<Transfer<R>>,
    queued_bytes: usize,
    /// Bytes of small paced frames since the last chunk.
    unpaced: usize,
    last_id: u32,
    owed_acks: u32,
    /// When each unacknowledged chunk was sent.
    in_flight: VecDeque<Instant>,
    window: usize,
    best_round_trip: Duration,
    last_repeated: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("the peer does not read what it is sent")]
pub struct Overflow;

impl<R> Default for Outbox<R> {
    fn default() -> Self {
        Self {
            small: VecDeque::new(),
            large: VecDeque::new(),
            queued_bytes: 0,
            unpaced: 0,
            last_id: 0,
            owed_acks: 0,
            in_flight: VecDeque::new(),
            window: 4,
            best_round_trip: Duration::from_secs(60),
            last_repeated: Vec::new(),
        }
    }
}

impl<R> Outbox<R> {
    pub fn push(&mut self, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        self.enqueue(encoded.len() <= SMALL, encoded, receipt)
    }

    /// For one of a run of frames that could fill the link. Now and then a small one goes as a chunk, so that the
    /// window holds the run back too.
    pub fn push_paced(&mut self, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        self.unpaced += encoded.len();
        self.enqueue(encoded.len() <= SMALL && self.unpaced <= CHUNK, encoded, receipt)
    }

    fn enqueue(&mut self, at_once: bool, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        if self.small.len() + self.large.len() >= MAX_QUEUED || self.queued_bytes > MAX_QUEUED_BYTES {
            return Err(Overflow);
        }
        self.queued_bytes += encoded.len();
        if at_once {
            self.small.push_back((encoded, receipt));
        } else {
            self.last_id = self.last_id.wrapping_add(1);
            self.large.push_back(Transfer { id: self.last_id, rest: encoded, receipt });
        }
        Ok(())
    }

    /// For a frame that comes again and again with little changed. It travels as a delta against the last one.
    pub fn push_repeated(&mut self, frame: &Frame, receipt: R) -> Result<(), Overflow> {
        if frame.encoded_len() <= MAX_REPEATED {
            let plain = frame.encode_to_vec();
            let packed = Frame::new(0, Body::Repeated(delta::encode(&self.last_repeated, &plain))).encode_to_vec();
            // Only small frames are sure to arrive in order.
            if packed.len() <= SMALL {
                self.last_repeated = plain;
                return self.push(packed.into(), receipt);
            }
        }
        self.push(encode(frame), receipt)
    }

    /// The next WebSocket message.
    pub fn pop(&mut self, now: Instant) -> Option<(Bytes, Option<R>)> {
        let message = |body| Bytes::from(Frame::new(0, body).encode_to_vec());
        if self.owed_acks > 0 {
            return Some((message(Body::Ack(std::mem::take(&mut self.owed_acks))), None));
        }
        if let Some((encoded, receipt)) = self.small.pop_front() {
            self.queued_bytes -= encoded.len();
            return Some((encoded, Some(receipt)));
        }
        if self.in_flight.len() >= self.window {
            return None;
        }
        let mut transfer = self.large.pop_front()?;
        let data = transfer.rest.split_to(transfer.rest.len().min(CHUNK));
        (self.queued_bytes, self.unpaced) = (self.queued_bytes - data.len(), 0);
        let last = transfer.rest.is_empty();
        let chunk = message(Body::Chunk(Chunk { transfer: transfer.id, data, last }));
        self.in_flight.push_back(now);
        if last {
            return Some((chunk, Some(transfer.receipt)));
        }
        self.large.insert(self.large.len().min(TRANSFERS - 1), transfer);
        Some((chunk, None))
    }

    pub fn owe_ack(&mut self) {
        self.owed_acks = self.owed_acks.saturating_add(1);
    }

    pub fn acked(&mut self, chunks: u32, now: Instant) {
        for sent in self.in_flight.drain(..self.in_flight.len().min(chunks as usize)) {
            let round_trip = now.saturating_duration_since(sent);
            self.best_round_trip = self.best_round_trip.min(round_trip);
            let window =
                if round_trip > self.best_round_trip + TOLERATED_DELAY { self.window - 1 } else { self.window + 1 };
            self.window = window.clamp(*WINDOW.start(), *WINDOW.end());
        }
    }
}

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
