//! Compresses a run of small frames together. An edge with a thousand scopes sends such a run on each connection.

use bytes::Bytes;
use prost::Message;

use super::CHUNK;
use crate::sync::delta;
use crate::wire::{Body, Bundle, Credential, Frame};
use crate::{Malformed, malformed};

/// Fewer would gain too little.
const FEWEST: usize = 4;
const MOST: usize = 256;
const MAX_BYTES: usize = 128 << 10;
/// Of one frame, before it is compressed.
const MAX_FRAME: usize = 4096;

/// Frames go together only if this is the same. So a bundle's size never depends on one caller's token and another's text.
#[derive(PartialEq)]
enum Secret {
    None,
    Token(String),
}

/// `None` for a frame that is never bundled.
fn secret_in(frame: &Frame) -> Option<Secret> {
    match frame.body.as_ref()? {
        Body::Application(application) => {
            let token = application.credential.as_ref().and_then(Credential::token);
            Some(token.map_or(Secret::None, |token| Secret::Token(token.into())))
        }
        Body::Approved(_) | Body::Commit(_) => Some(Secret::None),
        Body::Changes(progress) if progress.changes.is_empty() => Some(Secret::None),
        _ => None,
    }
}

struct Candidate {
    message: Bytes,
    /// With the frame before it was compressed, if it may be bundled.
    content: Option<(Secret, Bytes)>,
}

impl Candidate {
    fn new(message: Bytes) -> Self {
        let look = || {
            let plain = match Frame::decode(message.clone()).ok()?.body? {
                Body::Packed(packed) => delta::decode(&[], &packed, MAX_FRAME).ok()?,
                _ => message.clone(),
            };
            Some((secret_in(&Frame::decode(plain.clone()).ok()?)?, plain))
        };
        Self { content: look(), message }
    }

    fn goes_with(&self, other: &Self) -> bool {
        matches!((&self.content, &other.content), (Some((ours, _)), Some((theirs, _))) if ours == theirs)
    }
}

/// Gives the same frames in the same order, in fewer messages if that can be done.
pub fn bundle(messages: Vec<Bytes>) -> Vec<Bytes> {
    if messages.len() < FEWEST {
        return messages;
    }
    let (candidates, mut bundled) = (messages.into_iter().map(Candidate::new).collect::<Vec<_>>(), Vec::new());
    for run in candidates.chunk_by(Candidate::goes_with).flat_map(|run| run.chunks(MOST)) {
        pack(run, &mut bundled);
    }
    bundled
}

fn pack(run: &[Candidate], bundled: &mut Vec<Bytes>) {
    if run.len() < FEWEST {
        return bundled.extend(run.iter().map(|it| it.message.clone()));
    }
    let plain = Bundle { frames: run.iter().filter_map(|it| Some(it.content.as_ref()?.1.clone())).collect() };
    let packed = (plain.encoded_len() <= MAX_BYTES).then(|| delta::encode(&[], &plain.encode_to_vec()));
    match packed.filter(|packed| packed.len() <= CHUNK) {
        Some(packed) => bundled.push(Frame::new(0, Body::Bundled(packed)).encode_to_vec().into()),
        None => run.chunks(run.len().div_ceil(2)).for_each(|half| pack(half, bundled)),
    }
}

/// Gives the frames in a bundle. `decode` is how a frame from this peer is read.
pub(super) fn unbundle(
    packed: &[u8],
    decode: impl Fn(Bytes) -> Result<Frame, Malformed>,
) -> Result<Vec<Frame>, Malformed> {
    let plain = delta::decode(&[], packed, MAX_BYTES)?;
    let Bundle { frames } = Bundle::decode(plain).map_err(|error| malformed!("a bundle is garbled: {error}"))?;
    if frames.len() > MOST {
        return Err(malformed!("a bundle has more than {MOST} frames"));
    }
    let admit =
        |frame: Frame| secret_in(&frame).map(|_| frame).ok_or_else(|| malformed!("such a frame is never bundled"));
    frames.into_iter().map(|bytes| admit(decode(bytes)?)).collect()
}
