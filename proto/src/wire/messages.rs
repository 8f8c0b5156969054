//! What both sides know of the messages that wait in an edge's outbox.

use bytes::{BufMut, BytesMut};
use prost::Message;

/// The largest body of a message.
pub const MAX_BODY: usize = 256 << 10;
/// The largest `OutboxMessage`, with its path and its headers.
pub const MAX_MESSAGE: usize = MAX_BODY + (8 << 10);
/// The most headers that a message keeps.
pub const MAX_HEADERS: usize = 32;
/// How many queues an outbox may have. Each is of one caller and one Service, and takes a stream.
pub const MAX_QUEUES: usize = 128;

/// Whether a header of the caller's goes to the Service. None of these says who has sent the message.
pub fn is_passed(header: &str) -> bool {
    ["content-encoding", "content-type", "traceparent", "tracestate"].contains(&header) || header.starts_with("ce-")
}

/// Appends a message or a report as it crosses the link.
pub fn append(bytes: &mut BytesMut, message: &impl Message) {
    bytes.put_u32(message.encoded_len() as u32);
    message.encode_raw(bytes);
}
