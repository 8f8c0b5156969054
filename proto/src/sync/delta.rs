//! zstd, alone or against an earlier text.

use bytes::Bytes;
use zstd::zstd_safe::{self, CCtx, CParameter, DCtx};

use crate::{Malformed, malformed};

/// What compression is to save: bytes or time.
#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    Bytes,
    /// That of reading it, above all. The result has no checksum.
    Time,
}

/// Compresses `bytes` against `base`, which may be empty.
pub fn encode(base: &[u8], bytes: &[u8]) -> Bytes {
    Encoder::new(base, Aim::Bytes).encode(bytes)
}

/// Reverses [`encode`]. A result of more than `limit` bytes is refused before any is made.
pub fn decode(base: &[u8], packed: &[u8], limit: usize) -> Result<Bytes, Malformed> {
    let mut bytes = Vec::new();
    Decoder::default().decode(base, packed, limit, &mut bytes)?;
    Ok(bytes.into())
}

/// A compressor for many texts with one base. Making one costs more than a small text does.
pub struct Encoder<'a> {
    context: CCtx<'a>,
    base: &'a [u8],
    aim: Aim,
}

impl<'a> Encoder<'a> {
    /// Makes a compressor for `base`, which may be empty.
    pub fn new(base: &'a [u8], aim: Aim) -> Self {
        Self { context: CCtx::create(), base, aim }
    }

    /// Compresses `bytes` against the base.
    pub fn encode(&mut self, bytes: &[u8]) -> Bytes {
        let mut compress = || {
            let mut packed = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
            // Below 0 there are no Huffman tables, which take most of the time to read a small text.
            let level = if self.aim == Aim::Bytes { 3 } else { -1 };
            self.context.set_parameter(CParameter::CompressionLevel(level))?;
            self.context.set_parameter(CParameter::ChecksumFlag(self.aim == Aim::Bytes))?;
            self.context.ref_prefix(self.base)?;
            self.context.compress2(&mut packed, bytes).map(|_| Bytes::copy_from_slice(&packed))
        };
        // Only a lack of memory gets here. The reader refuses the empty result and asks again.
        compress().unwrap_or_default()
    }
}

/// A decompressor for many texts.
#[derive(Default)]
pub struct Decoder(DCtx<'static>);

impl Decoder {
    /// Decompresses `packed` against `base`, unless that would give more than `limit` bytes. The result takes the place
    /// of what `bytes` had.
    pub fn decode(&mut self, base: &[u8], packed: &[u8], limit: usize, bytes: &mut Vec<u8>) -> Result<(), Malformed> {
        let size = zstd_safe::get_frame_content_size(packed).ok().flatten();
        let size = size.ok_or_else(|| malformed!("compressed data does not state its size"))?;
        if size > limit as u64 {
            return Err(malformed!("compressed data would inflate to {size} bytes; the limit is {limit}"));
        }
        bytes.clear();
        bytes.reserve_exact(size as usize);
        // zstd takes a dictionary that lacks its own header as a prefix.
        let decoded = match base.starts_with(&zstd_safe::MAGIC_DICTIONARY.to_le_bytes()) {
            true => {
                let mut context = DCtx::create();
                context.ref_prefix(base).and_then(|_| context.decompress(bytes, packed))
            }
            false => self.0.decompress_using_dict(bytes, packed, base),
        };
        decoded.map(drop).map_err(|code| malformed!("compressed data is damaged: {}", zstd_safe::get_error_name(code)))
    }
}
