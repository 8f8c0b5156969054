//! Credit: a side sends only what the other has room for.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::BytesMut;
use holdfast_proto::wire::{Data, FEED_WINDOW, Failure, MAX_DATA, REPLY_WINDOW};

/// One direction of a stream's Data, at the end that sends.
pub enum Outbound {
    Open { credit: usize, window: usize },
    Closed,
}

impl Outbound {
    /// Makes an open direction with the credit of its first window.
    pub fn new(window: RangeInclusive<usize>) -> Self {
        Self::Open { credit: *window.start(), window: *window.end() }
    }

    /// Whether it is open, and has credit for `data`.
    pub fn has_room_for(&self, data: &Data) -> bool {
        matches!(self, Self::Open { credit, .. } if *credit >= data.bytes.len())
    }

    /// Counts `data` as sent. The last piece closes the direction.
    pub fn spend(&mut self, data: &Data) {
        match self {
            Self::Open { credit, .. } if !data.last => *credit = credit.saturating_sub(data.bytes.len()),
            _ => *self = Self::Closed,
        }
    }

    /// Adds credit that the peer has given. A peer cannot make the window larger than it may be.
    pub fn add_credit(&mut self, bytes: u32) {
        if let Self::Open { credit, window } = self {
            *credit = credit.saturating_add(bytes as usize).min(*window);
        }
    }
}

/// One direction of a stream's Data, at the end that receives. What is unread, what is owed and the peer's credit add
/// up to the window.
pub struct Inbound {
    window: usize,
    /// In one piece, so that many tiny frames cost no more than their bytes.
    unread: BytesMut,
    /// Bytes that have been read, and not been credited yet.
    owed: usize,
    is_closed: bool,
}

impl Inbound {
    /// Makes a direction in which nothing will come.
    pub fn closed() -> Self {
        Self { is_closed: true, ..Self::new(0) }
    }

    /// Makes an open direction.
    pub fn new(window: usize) -> Self {
        Self { window, unread: BytesMut::new(), owed: 0, is_closed: false }
    }

    /// Whether nothing more will come. Some bytes may still be unread.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Gives how many bytes wait to be read.
    pub fn unread(&self) -> usize {
        self.unread.len()
    }

    /// Keeps a piece of Data for the reader. It fails if the peer had no credit for it.
    pub fn receive(&mut self, Data { bytes, last }: Data) -> Result<(), Failure> {
        if self.is_closed {
            return Ok(());
        }
        if self.unread.len() + self.owed + bytes.len() > self.window {
            return Err(Failure::limit("more was sent than the stream had credit for"));
        }
        self.unread.extend_from_slice(&bytes);
        self.is_closed = last;
        Ok(())
    }

    /// Takes the credit that is due to the peer. A reader that comes back has passed on what it read before. Less than
    /// a quarter of the usual window is not worth a frame, and leaves the peer room for the largest Data.
    ///
    /// The window can shrink or grow by what has been read, so it doubles in a round trip at most. `resize` chooses.
    pub fn take_credit(&mut self, resize: impl FnOnce(RangeInclusive<usize>) -> usize) -> Option<u32> {
        if self.owed < self.window.min(REPLY_WINDOW) / 4 || self.is_closed {
            return None;
        }
        let owed = std::mem::take(&mut self.owed);
        let in_use = self.window - owed;
        self.window = resize(in_use..=self.window + owed);
        Some((self.window - in_use) as u32).filter(|&credit| credit > 0)
    }

    /// Takes the next piece of Data. `None` while more is to come and none has.
    pub fn read(&mut self) -> Option<Data> {
        let bytes = match self.unread.len() {
            0 if !self.is_closed => return None,
            ..=MAX_DATA => std::mem::take(&mut self.unread),
            _ => self.unread.split_to(MAX_DATA),
        };
        self.owed += bytes.len();
        Some(Data { bytes: bytes.freeze(), last: self.is_closed && self.unread.is_empty() })
    }
}

/// For each such part of the link's round trip, one more [`FEED_WINDOW`] may be on its way.
const ROUND_TRIP_PER_WINDOW: Duration = Duration::from_millis(100);
/// An edge stops reading its link when 8 MiB wait for its disk.
const MAX_WINDOWS: u128 = 14;

/// Holds all of an edge's feeds back while its disk is behind, so that its link stays free for all else.
#[derive(Default)]
pub struct FeedWindow {
    /// At the cloud: what has left, and is not known to be on the edge's disk.
    unwritten: usize,
    /// The part of that which has yet to arrive, each with the number of chunks that are acknowledged by then.
    travelling: VecDeque<(usize, usize)>,
    acknowledged: usize,
    /// So much of that part does not count. Only a long link needs any, and on a short one it would all wait for the disk.
    allowance: usize,
    /// At the edge: what is on its disk, and has not been credited yet.
    owed: usize,
}

impl FeedWindow {
    /// Whether the feeds may send more.
    pub fn is_open(&self) -> bool {
        let travelling: usize = self.travelling.iter().map(|(bytes, _)| bytes).sum();
        self.unwritten < FEED_WINDOW + travelling.min(self.allowance)
    }

    /// Counts bytes that have left for the edge, with `in_flight` chunks on their way. A frame counts only once it has left, so a large one on a slow link
    /// holds up no other.
    pub fn spend(&mut self, bytes: usize, in_flight: usize) {
        self.unwritten = self.unwritten.saturating_add(bytes);
        let due = self.acknowledged + in_flight;
        match self.travelling.back_mut() {
            Some((earlier, same)) if *same == due => *earlier += bytes,
            _ if bytes > 0 && in_flight > 0 => self.travelling.push_back((bytes, due)),
            _ => {}
        }
    }

    /// Notes that so many more chunks have arrived, over a link with this round trip.
    pub fn note_ack(&mut self, chunks: usize, round_trip: Duration) {
        self.acknowledged += chunks;
        while self.travelling.pop_front_if(|(_, due)| *due <= self.acknowledged).is_some() {}
        self.allowance =
            FEED_WINDOW * (round_trip.as_millis() / ROUND_TRIP_PER_WINDOW.as_millis()).min(MAX_WINDOWS) as usize;
    }

    /// Notes that the edge has written this many bytes.
    pub fn add_credit(&mut self, bytes: u32) {
        self.unwritten = self.unwritten.saturating_sub(bytes as usize);
    }

    /// Counts bytes that are on the edge's disk. Gives the credit to send, once that is worth a frame.
    pub fn written(&mut self, bytes: usize) -> Option<u32> {
        self.owed += bytes;
        (self.owed >= FEED_WINDOW / 4).then(|| std::mem::take(&mut self.owed) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_long_link_a_feed_counts_only_once_it_has_arrived() {
        for (milliseconds, is_open) in [(20, false), (2000, true)] {
            let (mut window, round_trip) = (FeedWindow::default(), Duration::from_millis(milliseconds));
            window.note_ack(1, round_trip);
            window.spend(4 * FEED_WINDOW, 10);
            assert_eq!(window.is_open(), is_open);
            window.note_ack(10, round_trip);
            assert!(!window.is_open(), "it waits for the disk now");
        }
    }
}
