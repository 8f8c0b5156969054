//! How frames cross the link: compressed, in chunks, and paced, so that a small frame never waits long behind a
//! large one.

mod bulk;
mod bundle;
mod outbox;
mod reassembler;
mod window;

use bytes::Bytes;
use prost::Message;

pub use self::bundle::bundle;
pub use self::outbox::{Outbox, Overflow};
pub use self::reassembler::{Peer, Reassembler, Received, Remnants};
use crate::sync::delta;
use crate::wire::{Body, Frame};

/// Half a second at 64 kbit/s.
const CHUNK: usize = 4096;
/// So many chunks fill 10 Mbit/s at a round trip of 3 s.
const MAX_IN_FLIGHT: usize = 1024;
/// The largest WebSocket message.
pub const MAX_MESSAGE: usize = CHUNK + 64;
const WORTH_PACKING: usize = 200;
/// The largest frame that is kept as the base of the next one like it.
const MAX_REPEATED: usize = 2048;
/// How many large frames may be interleaved.
const TRANSFERS: usize = 4;
const MAX_REMNANTS: usize = 2 * TRANSFERS;

/// Whether the frame is large, and would be the same if a later connection had to send it again.
pub fn is_worth_resuming(body: &Body) -> bool {
    matches!(body, Body::Objects(_) | Body::Discovery(_) | Body::Offer(_) | Body::Commit(_))
        && body.encoded_len() > CHUNK
}

/// Gives a frame's bytes, compressed if that is worth it.
pub fn encode(frame: &Frame) -> Bytes {
    let plain = frame.encode_to_vec();
    // Changes are compressed already, once for all edges.
    if plain.len() < WORTH_PACKING || matches!(frame.body, Some(Body::Changes(_))) {
        return plain.into();
    }
    let packed = Frame::new(0, Body::Packed(delta::encode(&[], &plain))).encode_to_vec();
    if packed.len() < plain.len() { packed.into() } else { plain.into() }
}
