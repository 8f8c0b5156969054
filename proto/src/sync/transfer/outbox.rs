//! Decides what is sent next.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;

use super::bulk::BulkWindow;
use super::window::{Flight, Window};
use super::{CHUNK, MAX_REMNANTS, MAX_REPEATED, TRANSFERS, encode};
use crate::sync::delta;
use crate::sync::digest::hash;
use crate::wire::{Body, Chunk, Frame, Remnant};

/// A frame up to this size is sent at once.
const SMALL: usize = 1024;
const MAX_QUEUED: usize = 16_384;
const MAX_QUEUED_BYTES: usize = 32 << 20;

struct Transfer<R> {
    id: u32,
    rest: Bytes,
    /// 0 if the frame has it inside.
    stream: u64,
    /// The hash of what comes before `rest`, until the first chunk has said so.
    resumes: u64,
    is_bulk: bool,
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
    in_flight: VecDeque<Flight>,
    window: Window,
    bulk_window: BulkWindow,
    last_repeated: Vec<u8>,
    /// What the peer has from earlier connections.
    remnants: Vec<Remnant>,
}

/// The error that too much waits for a peer that does not read.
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
            window: Window::default(),
            bulk_window: BulkWindow::default(),
            last_repeated: Vec::new(),
            remnants: Vec::new(),
        }
    }
}

impl<R> Outbox<R> {
    /// Queues a frame. A small one is sent whole, and a large one in chunks.
    pub fn push(&mut self, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        self.enqueue(encoded.len() <= SMALL, encoded, receipt)
    }

    /// Queues one of a run of frames that could fill the link. Now and then a small one goes as a chunk, so that the
    /// window holds the run back too.
    pub fn push_paced(&mut self, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        self.unpaced += encoded.len();
        self.enqueue(encoded.len() <= SMALL && self.unpaced <= CHUNK, encoded, receipt)
    }

    /// Queues a frame that gives way to all others. It is paced as by [`Outbox::push_paced`].
    pub fn push_bulk(&mut self, encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        let before = self.large.len();
        self.push_paced(encoded, receipt)?;
        if let Some(transfer) = self.large.get_mut(before) {
            transfer.is_bulk = true;
        }
        Ok(())
    }

    /// Notes the starts of frames that the peer has from earlier connections.
    pub fn expect_remnants(&mut self, remnants: &[Remnant]) {
        self.remnants = remnants.iter().take(MAX_REMNANTS).copied().collect();
        self.remnants.sort_by_key(|remnant| std::cmp::Reverse(remnant.length));
    }

    /// Queues a frame that was encoded with stream 0. What the peer has of it already is left out.
    pub fn push_resumable(&mut self, stream: u64, mut encoded: Bytes, receipt: R) -> Result<(), Overflow> {
        let is_start = |it: &Remnant| encoded.get(..it.length as usize).is_some_and(|start| hash(start) == it.hash);
        let remnant = self.remnants.iter().position(is_start).map(|index| self.remnants.remove(index));
        let Remnant { length, hash } = remnant.unwrap_or_default();
        self.enqueue(false, encoded.split_off(length as usize), receipt)?;
        if let Some(transfer) = self.large.back_mut() {
            (transfer.stream, transfer.resumes) = (stream, hash);
        }
        Ok(())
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
            self.large.push_back(Transfer {
                id: self.last_id,
                rest: encoded,
                stream: 0,
                resumes: 0,
                is_bulk: false,
                receipt,
            });
        }
        Ok(())
    }

    /// Queues a frame that comes again and again with little changed. It travels as a delta against the last one.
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

    /// Whether no frame and no acknowledgement waits to be sent.
    pub fn is_empty(&self) -> bool {
        self.owed_acks == 0 && self.small.is_empty() && self.large.is_empty()
    }

    /// Takes the next WebSocket message that may leave, with the receipt of the frame that it completes.
    pub fn pop(&mut self, now: Instant) -> Option<(Bytes, Option<R>)> {
        let message = |stream, body| Bytes::from(Frame::new(stream, body).encode_to_vec());
        if self.owed_acks > 0 {
            return Some((message(0, Body::Ack(std::mem::take(&mut self.owed_acks))), None));
        }
        if let Some((encoded, receipt)) = self.small.pop_front() {
            self.queued_bytes -= encoded.len();
            return Some((encoded, Some(receipt)));
        }
        if !self.window.has_room(self.in_flight.len(), now) {
            return None;
        }
        let may_go = |transfer: &Transfer<R>| !transfer.is_bulk || self.bulk_window.has_room(self.in_flight.len());
        let mut transfer = self.large.remove(self.large.iter().take(TRANSFERS).position(may_go)?)?;
        if transfer.is_bulk {
            self.bulk_window.note_sent(now);
        }
        let data = transfer.rest.split_to(transfer.rest.len().min(CHUNK));
        (self.queued_bytes, self.unpaced) = (self.queued_bytes - data.len(), 0);
        let last = transfer.rest.is_empty();
        let chunk = Chunk { transfer: transfer.id, data, last, resumes: std::mem::take(&mut transfer.resumes) };
        let chunk = message(if last { transfer.stream } else { 0 }, Body::Chunk(chunk));
        self.in_flight.push_back(Flight { sent: now, ahead: self.in_flight.len(), is_bulk: transfer.is_bulk });
        if last {
            return Some((chunk, Some(transfer.receipt)));
        }
        self.large.insert(self.large.len().min(TRANSFERS - 1), transfer);
        Some((chunk, None))
    }

    /// Gives how many chunks are on their way.
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Gives the link's round trip when nothing of ours queues in it.
    pub fn best_round_trip(&self) -> Duration {
        self.window.best_round_trip()
    }

    /// Notes that a chunk has arrived and must be acknowledged.
    pub fn owe_ack(&mut self) {
        self.owed_acks = self.owed_acks.saturating_add(1);
    }

    /// Notes that the peer has acknowledged the oldest `chunks`, and adjusts the windows.
    pub fn acked(&mut self, chunks: u32, now: Instant) {
        for flight in self.in_flight.drain(..self.in_flight.len().min(chunks as usize)) {
            self.window.note_ack(&flight, now);
            if flight.is_bulk {
                let round_trip = now.saturating_duration_since(flight.sent);
                self.bulk_window.note_ack(flight.ahead, round_trip, self.window.best_round_trip(), now);
            }
        }
    }
}
