//! The format in which a layer crosses the link as a patch, and how it is applied. Both layers are unpacked.
//!
//! A patch is one zstd frame with a run of `PatchBlock`s, each behind its length. As with bsdiff, a copy from the base
//! may differ in single bytes, since a program's addresses shift with each change. Unlike with zstd's own deltas, neither
//! layer has to be in memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;

use prost::Message;

use super::layer;
use crate::wire::PatchBlock;

/// The most bytes of the new layer that one block gives.
pub const BLOCK: usize = 2 << 20;
/// A changed byte takes two, and a short copy a few more.
const MAX_ENCODED_BLOCK: usize = 3 * BLOCK;

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the patch is damaged")
}

/// Appends a block to a patch, before its compression.
pub fn write_block(block: &PatchBlock, patch: &mut impl Write) -> io::Result<()> {
    patch.write_all(&(block.encoded_len() as u32).to_be_bytes())?;
    patch.write_all(&block.encode_to_vec())
}

/// Writes the new layer. Whoever takes that must check its digest.
pub fn apply(base: &File, patch: impl Read, layer: &mut impl Write) -> io::Result<()> {
    let mut patch = BufReader::new(layer::unzstd(patch)?);
    let (mut made, mut room) = (Vec::new(), layer::MAX_UNPACKED);
    while !patch.fill_buf()?.is_empty() {
        apply_block(base, &read_block(&mut patch)?, &mut made)?;
        room = room.checked_sub(made.len().max(1) as u64).ok_or_else(damaged)?;
        layer.write_all(&made)?;
    }
    Ok(())
}

fn read_block(patch: &mut impl Read) -> io::Result<PatchBlock> {
    let mut length = [0; 4];
    patch.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_ENCODED_BLOCK {
        return Err(damaged());
    }
    let mut encoded = vec![0; length];
    patch.read_exact(&mut encoded)?;
    PatchBlock::decode(bytes::Bytes::from(encoded)).map_err(|_| damaged())
}

fn apply_block(base: &File, block: &PatchBlock, made: &mut Vec<u8>) -> io::Result<()> {
    made.clear();
    let (mut literals, mut offset) = (&block.literals[..], 0_i64);
    for ((&shift, &copied), &inserted) in block.shifts.iter().zip(&block.copied).zip(&block.inserted) {
        let start = made.len();
        if start + copied as usize + inserted as usize > BLOCK {
            return Err(damaged());
        }
        offset = offset.wrapping_add(shift);
        made.resize(start + copied as usize, 0);
        base.read_exact_at(&mut made[start..], offset.wrapping_add(start as i64) as u64)?;
        made.extend_from_slice(literals.split_off(..inserted as usize).ok_or_else(damaged)?);
    }
    let mut rest = &mut made[..];
    for (&gap, &difference) in block.gaps.iter().zip(&block.differences) {
        let changed = rest.split_off_mut(..=gap as usize).and_then(<[u8]>::last_mut).ok_or_else(damaged)?;
        *changed = changed.wrapping_add(difference);
    }
    Ok(())
}
