//! Splits one direction of a Kubernetes stream into its frames, as far as a relay must know them.

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http::header::{SEC_WEBSOCKET_PROTOCOL, UPGRADE};

/// A longer frame is passed on as it comes. Kubernetes makes them of 32 KiB at most.
const MAX_HELD: usize = 64 << 10;

const SPDY_HEAD: usize = 8;
/// A control frame of version 3 and type 6, without flags, and with four bytes.
const SPDY_PING: [u8; SPDY_HEAD] = [0x80, 3, 0, 6, 0, 0, 0, 4];
/// The stream that a client of `exec` or `attach` opens first, and reads the exit status from.
const SPDY_ERROR_STREAM: [u8; 4] = [0, 0, 0, 1];
const SPDY_FIN: u8 = 1;

/// The first bytes of whole control frames.
const WEBSOCKET_PING: u8 = 0x89;
const WEBSOCKET_PONG: u8 = 0x8a;
const WEBSOCKET_MASKED: u8 = 0x80;
const WEBSOCKET_MAX_CONTROL: usize = 125;

/// The framing of an upgraded Kubernetes connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protocol {
    Spdy,
    WebSocket,
}

/// A frame, or a run of bytes that is passed on as it is.
#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A client's, with the frame that answers it.
    Ping {
        frame: Bytes,
        pong: Bytes,
    },
    /// A frame that holds an exit status.
    Status(Bytes),
    Other(Bytes),
}

impl Piece {
    /// Gives its bytes as they were read.
    pub fn bytes(&self) -> &[u8] {
        let (Self::Ping { frame, .. } | Self::Status(frame) | Self::Other(frame)) = self;
        frame
    }
}

enum Length {
    Known(u64),
    /// More of the head must come.
    Unknown,
    /// These bytes begin no frame.
    Foreign,
}

impl Protocol {
    /// Gives the protocol of a 101 with these headers. `None` for an application's own, whose pings are its own
    /// business.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let subprotocol = text(SEC_WEBSOCKET_PROTOCOL);
        let is_kubernetes = ["channel.k8s.io", "portforward.k8s.io"].iter().any(|it| subprotocol.ends_with(it));
        match &*text(UPGRADE).to_lowercase() {
            "spdy/3.1" => Some(Self::Spdy),
            "websocket" if is_kubernetes => Some(Self::WebSocket),
            _ => None,
        }
    }

    /// Of the frame that `bytes` begin with, with its head.
    fn length(self, bytes: &[u8]) -> Length {
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
        match (self, bytes) {
            (Self::Spdy, [0 | 0x80, ..]) => {
                bytes.get(5..SPDY_HEAD).map_or(Length::Unknown, |it| Length::Known(number(it) + SPDY_HEAD as u64))
            }
            (Self::Spdy, [_, ..]) => Length::Foreign,
            (Self::WebSocket, [_, second, rest @ ..]) => {
                let mask = if second & WEBSOCKET_MASKED == 0 { 0 } else { 4 };
                let extended = match second & !WEBSOCKET_MASKED {
                    126 => 2,
                    127 => 8,
                    short => return Length::Known(2 + mask + u64::from(short)),
                };
                let head = 2 + extended as u64 + mask;
                rest.get(..extended).map_or(Length::Unknown, |it| Length::Known(number(it).saturating_add(head)))
            }
            _ => Length::Unknown,
        }
    }

    fn classify(self, frame: Bytes) -> Piece {
        match (self, &frame[..]) {
            // The server's pings are even, and so are the client's answers to them.
            (Self::Spdy, [.., id]) if frame.starts_with(&SPDY_PING) && id % 2 == 1 => {
                Piece::Ping { pong: frame.clone(), frame }
            }
            (Self::Spdy, _) if frame.starts_with(&SPDY_ERROR_STREAM) && frame.len() > SPDY_HEAD => Piece::Status(frame),
            (Self::WebSocket, [WEBSOCKET_PING, second, a, b, c, d, payload @ ..])
                if payload.len() <= WEBSOCKET_MAX_CONTROL && *second == WEBSOCKET_MASKED | payload.len() as u8 =>
            {
                let unmasked = payload.iter().zip([a, b, c, d].into_iter().cycle()).map(|(byte, mask)| byte ^ mask);
                Piece::Ping { pong: [WEBSOCKET_PONG, payload.len() as u8].into_iter().chain(unmasked).collect(), frame }
            }
            _ => Piece::Other(frame),
        }
    }
}

/// Makes the SPDY frame that gives a client this exit status.
pub fn spdy_status(json: &[u8]) -> Vec<u8> {
    let [_, length @ ..] = (json.len() as u32).to_be_bytes();
    [&SPDY_ERROR_STREAM[..], &[SPDY_FIN], &length, json].concat()
}

/// A buffer that cuts the bytes of one direction into pieces.
pub struct Splitter {
    /// `None` once the bytes have turned out to be something else. They then pass as they are.
    protocol: Option<Protocol>,
    /// What has been read, and is no piece yet.
    pub buffer: BytesMut,
    /// How much is still to come of a frame that is too long to hold.
    rest: u64,
}

impl Splitter {
    /// Makes a splitter for `protocol`. Without one, bytes pass as they are.
    pub fn new(protocol: Option<Protocol>) -> Self {
        Self { protocol, buffer: BytesMut::new(), rest: 0 }
    }

    /// Whether another frame may follow the pieces so far.
    pub fn is_between_frames(&self) -> bool {
        self.protocol.is_some() && self.rest == 0
    }

    /// Takes the next piece from the buffer. `None` if more must be read first.
    pub fn next_piece(&mut self) -> Option<Piece> {
        if self.buffer.is_empty() {
            return None;
        }
        if let Some(protocol) = self.protocol.filter(|_| self.rest == 0) {
            match protocol.length(&self.buffer) {
                Length::Unknown => return None,
                Length::Foreign => self.protocol = None,
                Length::Known(length) if length > MAX_HELD as u64 => self.rest = length,
                Length::Known(length) if length > self.buffer.len() as u64 => return None,
                Length::Known(length) => {
                    return Some(protocol.classify(self.buffer.split_to(length as usize).freeze()));
                }
            }
        }
        let all = self.buffer.len() as u64;
        let taken = if self.protocol.is_some() { self.rest.min(all) } else { all };
        self.rest = self.rest.saturating_sub(taken);
        Some(Piece::Other(self.buffer.split_to(taken as usize).freeze()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    fn encode(mut frame: Frame, mask: Option<[u8; 4]>) -> Vec<u8> {
        frame.header_mut().mask = mask;
        let mut bytes = Vec::new();
        frame.format(&mut bytes).unwrap();
        bytes
    }

    /// A ping and its pong.
    fn ping(protocol: Protocol) -> (Vec<u8>, Vec<u8>) {
        let spdy = [&SPDY_PING[..], &[0, 0, 0, 3]].concat();
        match protocol {
            Protocol::Spdy => (spdy.clone(), spdy),
            Protocol::WebSocket => {
                (encode(Frame::ping("hello"), Some([1, 2, 3, 4])), encode(Frame::pong("hello"), None))
            }
        }
    }

    /// A frame that is full of what looks like pings.
    fn data(protocol: Protocol, length: usize) -> Vec<u8> {
        let payload: Vec<_> = ping(protocol).0.into_iter().cycle().take(length).collect();
        match protocol {
            Protocol::Spdy => [&[0, 0, 0, 3], &(length as u32).to_be_bytes(), &payload[..]].concat(),
            Protocol::WebSocket => encode(Frame::message(payload, OpCode::Data(Data::Binary), true), Some([0; 4])),
        }
    }

    /// The pieces, and what is left.
    fn split(protocol: Protocol, bytes: &[u8], step: usize) -> (Vec<Piece>, BytesMut) {
        let mut splitter = Splitter::new(Some(protocol));
        let mut pieces = Vec::new();
        for read in bytes.chunks(step) {
            splitter.buffer.extend_from_slice(read);
            pieces.extend(std::iter::from_fn(|| splitter.next_piece()));
            assert!(splitter.buffer.len() < MAX_HELD);
        }
        (pieces, splitter.buffer)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

        #[test]
        fn pings_are_found_between_frames_only(
            protocol in prop::sample::select(&[Protocol::Spdy, Protocol::WebSocket]),
            lengths in prop::collection::vec(prop_oneof![0..200_usize, 65_500..65_600_usize], 1..4),
            step in prop_oneof![3..20_usize, 1000..100_000_usize],
        ) {
            let (ping, pong) = ping(protocol);
            let bytes: Vec<_> = lengths.iter().flat_map(|length| [data(protocol, *length), ping.clone()].concat()).collect();
            let (pieces, left) = split(protocol, &bytes, step);
            let pings: Vec<_> = pieces.iter().filter(|piece| !matches!(piece, Piece::Other(_))).collect();
            let expected = Piece::Ping { frame: ping.into(), pong: pong.into() };
            prop_assert_eq!(pings, vec![&expected; lengths.len()]);
            prop_assert!(left.is_empty() && pieces.iter().flat_map(Piece::bytes).eq(&bytes));
        }

        #[test]
        fn no_byte_is_lost_whatever_comes(
            protocol in prop::sample::select(&[Protocol::Spdy, Protocol::WebSocket]),
            bytes in prop::collection::vec(prop::sample::select(&[0, 0, 0, 1, 3, 6, 0x80, 0x84, 0x89, 0xfe, 0xff]), 0..100),
            step in 1..20_usize,
        ) {
            let (pieces, left) = split(protocol, &bytes, step);
            prop_assert!(pieces.iter().flat_map(Piece::bytes).chain(&left).eq(&bytes));
        }
    }
}
