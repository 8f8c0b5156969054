//! zstd, alone or against an earlier text.

use bytes::Bytes;
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

use crate::{Malformed, malformed};

const LEVEL: i32 = 3;

/// Compresses `bytes` against `base`, which may be empty.
pub fn encode(base: &[u8], bytes: &[u8]) -> Bytes {
    let compress = || {
        let mut context = CCtx::create();
        let mut packed = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
        context.set_parameter(CParameter::CompressionLevel(LEVEL))?;
        context.set_parameter(CParameter::ChecksumFlag(true))?;
        context.ref_prefix(base)?;
        context.compress2(&mut packed, bytes).map(|_| Bytes::copy_from_slice(&packed))
    };
    // Only a lack of memory gets here. The peer refuses the empty result and asks again.
    compress().unwrap_or_default()
}

/// The reverse of [`encode`]. A result of more than `limit` bytes is refused before any is made.
pub fn decode(base: &[u8], packed: &[u8], limit: usize) -> Result<Bytes, Malformed> {
    let size = zstd_safe::get_frame_content_size(packed).ok().flatten();
    let size = size.ok_or_else(|| malformed!("compressed data does not state its size"))?;
    if size > limit as u64 {
        return Err(malformed!("compressed data would inflate to {size} bytes; the limit is {limit}"));
    }
    let mut bytes = Vec::with_capacity(size as usize);
    let mut context = DCtx::create();
    context
        .ref_prefix(base)
        .and_then(|_| context.decompress(&mut bytes, packed))
        .map_err(|code| malformed!("compressed data is damaged: {}", zstd_safe::get_error_name(code)))?;
    Ok(bytes.into())
}
