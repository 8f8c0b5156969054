//! Makes the patch from one unpacked layer to another. It waits for the disk, and its memory does not grow with them.
//!
//! It matches as bsdiff does: an exact match gives an *offset* between the two layers, which is kept for as long as most
//! bytes agree. A sampled hash table finds the matches. bsdiff's suffix array would take five times the layer's size.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use holdfast_proto::images::patch::{self, BLOCK};
use holdfast_proto::wire::PatchBlock;

/// The bytes that are hashed, and so the shortest match.
const KEY: usize = 12;
/// The table has at most so many slots, of four bytes each. A larger base is sampled more sparsely.
const MAX_SLOTS: u64 = 1 << 24;
const MIN_STRIDE: u64 = 4;
/// A slot has the number of a sample, and below it so many bits of its hash. They spare most reads that find no match.
const CHECK_BITS: u32 = 7;
/// Another offset must match so many bytes more than the present one, to be worth its place in the patch.
const MIN_GAIN: usize = 8;
/// How far a match is compared before it is judged.
const LOOKAHEAD: usize = 256;
const PAGE: u64 = 4096;
const CACHED_PAGES: usize = 4096;

fn hash(key: &[u8]) -> u64 {
    let word = |bytes: Option<&[u8; 8]>| u64::from_le_bytes(bytes.copied().unwrap_or_default());
    (word(key.first_chunk()).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29) ^ word(key.last_chunk()))
        .wrapping_mul(0xC2B2_AE3D_27D4_EB4F)
}

/// Says where in the base a run of [`KEY`] bytes may be.
struct Samples {
    slots: Vec<u32>,
    stride: u64,
}

impl Samples {
    fn of(base: &File, size: u64) -> io::Result<Self> {
        let stride = size.div_ceil(MAX_SLOTS).max(MIN_STRIDE);
        let mut samples = Self { slots: vec![0; (2 * size / stride).clamp(1, MAX_SLOTS) as usize], stride };
        let step = stride * 4096;
        let mut buffer = vec![0; step as usize + KEY - 1];
        for start in (0..size).step_by(step as usize) {
            let length = buffer.len().min((size - start) as usize);
            base.read_exact_at(&mut buffer[..length], start)?;
            for (index, key) in buffer[..length].windows(KEY).step_by(stride as usize).enumerate() {
                let (slot, check) = samples.place(key);
                samples.slots[slot] = ((start / stride) as u32 + index as u32 + 1) << CHECK_BITS | check;
            }
        }
        Ok(samples)
    }

    fn place(&self, key: &[u8]) -> (usize, u32) {
        let hash = hash(key);
        ((((hash >> 32) * self.slots.len() as u64) >> 32) as usize, hash as u32 >> (32 - CHECK_BITS))
    }

    fn find(&self, key: &[u8]) -> Option<i64> {
        let (slot, check) = self.place(key);
        let number = (self.slots[slot] >> CHECK_BITS).checked_sub(1)?;
        (self.slots[slot] % (1 << CHECK_BITS) == check).then_some((u64::from(number) * self.stride) as i64)
    }
}

/// The base, behind a cache of its pages.
struct Base<'a> {
    file: &'a File,
    size: u64,
    /// Each with its number.
    pages: Vec<(u64, Vec<u8>)>,
}

impl Base<'_> {
    /// Gives the bytes from `position` to the end of its page. There are none outside the base.
    fn at(&mut self, position: i64) -> io::Result<&[u8]> {
        let Some(position) = u64::try_from(position).ok().filter(|&it| it < self.size) else { return Ok(&[]) };
        let number = position / PAGE;
        let (cached, page) = &mut self.pages[number as usize % CACHED_PAGES];
        if *cached != number {
            page.resize(PAGE.min(self.size - number * PAGE) as usize, 0);
            self.file.read_exact_at(page, number * PAGE)?;
            *cached = number;
        }
        Ok(&page[(position % PAGE) as usize..])
    }

    fn byte(&mut self, position: i64) -> io::Result<Option<u8>> {
        Ok(self.at(position)?.first().copied())
    }

    /// Counts the first bytes of `new` that the base has at `position`.
    fn common_prefix(&mut self, position: i64, new: &[u8]) -> io::Result<usize> {
        let mut length = 0;
        loop {
            let page = self.at(position + length as i64)?;
            let same = page.iter().zip(&new[length..]).take_while(|(old, new)| old == new).count();
            length += same;
            if same == 0 || same < page.len() {
                return Ok(length);
            }
        }
    }

    /// Counts all bytes of `new` that the base has at `position`.
    fn agreement(&mut self, position: i64, new: &[u8]) -> io::Result<usize> {
        let mut count = 0;
        for (position, &byte) in (position..).zip(new) {
            count += usize::from(self.byte(position)? == Some(byte));
        }
        Ok(count)
    }
}

/// Makes one block.
struct Differ<'a, 'f> {
    base: &'a mut Base<'f>,
    new: &'a [u8],
    block: PatchBlock,
    /// These two go into `block` at the end.
    differences: Vec<u8>,
    literals: Vec<u8>,
    /// What is added to a position in `new` to get that in the base, from `done` on.
    offset: i64,
    /// That of the last copy in `block`.
    written_offset: i64,
    /// How much of `new` is in `block`.
    done: usize,
    /// The position after the last byte that has differed from its copy.
    after_difference: usize,
}

impl<'a, 'f> Differ<'a, 'f> {
    fn new(base: &'a mut Base<'f>, new: &'a [u8], offset: i64) -> Self {
        Self {
            base,
            new,
            block: PatchBlock::default(),
            differences: Vec::new(),
            literals: Vec::new(),
            offset,
            written_offset: 0,
            done: 0,
            after_difference: 0,
        }
    }

    fn run(&mut self, samples: &Samples) -> io::Result<()> {
        let mut position = 0;
        loop {
            position += self.base.common_prefix(self.offset + position as i64, &self.new[position..])?;
            let Some(key) = self.new.get(position..position + KEY) else {
                return self.close(self.new.len(), self.offset);
            };
            match samples.find(key) {
                Some(found) if self.is_better(position, found)? => self.close(position, found - position as i64)?,
                _ => position += 1,
            }
        }
    }

    fn is_better(&mut self, position: usize, found: i64) -> io::Result<bool> {
        let ahead = &self.new[position..self.new.len().min(position + LOOKAHEAD)];
        let length = self.base.common_prefix(found, ahead)?;
        Ok(length >= KEY && length > self.base.agreement(self.offset + position as i64, &ahead[..length])? + MIN_GAIN)
    }

    /// Ends the present copy, since one with the offset `next` has begun by `end`. What lies between them is inserted.
    fn close(&mut self, end: usize, next: i64) -> io::Result<()> {
        // A byte that agrees counts for a copy, and any other against it.
        let (mut score, mut best_copy) = (0, (0, self.done));
        // The same for the next copy, up to here, so that the best split can be told in one pass.
        let (mut next_score, mut best_split) = (0, (0, self.done, self.done));
        for position in self.done..end {
            let mut points = |offset: i64| {
                let old = self.base.byte(offset + position as i64)?;
                io::Result::Ok(old.map_or(-2 * BLOCK as i64, |old| if old == self.new[position] { 1 } else { -1 }))
            };
            score += points(self.offset)?;
            next_score += points(next)?;
            if score > best_copy.0 {
                best_copy = (score, position + 1);
            }
            if best_copy.0 - next_score >= best_split.0 || (end == self.new.len() && position + 1 == end) {
                best_split = (best_copy.0 - next_score, best_copy.1, position + 1);
            }
        }
        let (_, copy_end, next_start) = best_split;
        self.write(copy_end, next_start)?;
        self.offset = next;
        Ok(())
    }

    fn write(&mut self, copy_end: usize, literals_end: usize) -> io::Result<()> {
        for position in self.done..copy_end {
            let old = self.base.byte(self.offset + position as i64)?.unwrap_or_default();
            if old != self.new[position] {
                self.block.gaps.push((position - self.after_difference) as u32);
                self.differences.push(self.new[position].wrapping_sub(old));
                self.after_difference = position + 1;
            }
        }
        self.block.shifts.push(self.offset - self.written_offset);
        self.block.copied.push((copy_end - self.done) as u32);
        self.block.inserted.push((literals_end - copy_end) as u32);
        self.literals.extend_from_slice(&self.new[copy_end..literals_end]);
        (self.written_offset, self.done) = (self.offset, literals_end);
        Ok(())
    }
}

/// Writes the blocks that make `new` of `base`. The caller compresses them.
pub fn diff(base: &File, mut new: impl Read, blocks: &mut impl Write) -> io::Result<()> {
    let size = base.metadata()?.len();
    let samples = Samples::of(base, size)?;
    let mut base = Base { file: base, size, pages: vec![(u64::MAX, Vec::new()); CACHED_PAGES] };
    let (mut buffer, mut offset) = (Vec::new(), 0);
    loop {
        buffer.clear();
        if new.by_ref().take(BLOCK as u64).read_to_end(&mut buffer)? == 0 {
            return Ok(());
        }
        let mut differ = Differ::new(&mut base, &buffer, offset);
        differ.run(&samples)?;
        offset = differ.offset + buffer.len() as i64;
        let Differ { block, differences, literals, .. } = differ;
        patch::write_block(
            &PatchBlock { differences: differences.into(), literals: literals.into(), ..block },
            blocks,
        )?;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file_with(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file
    }

    fn noise(seed: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    }

    /// Gives the size of the patch, which must make `new` again.
    fn round_trip(base: &[u8], new: &[u8]) -> usize {
        let (base, mut blocks, mut made) = (file_with(base), Vec::new(), Vec::new());
        diff(&base, new, &mut blocks).unwrap();
        let packed = zstd::encode_all(&blocks[..], 3).unwrap();
        patch::apply(&base, &packed[..], &mut made).unwrap();
        assert!(made == new);
        packed.len()
    }

    #[test]
    fn moved_parts_and_shifted_addresses_cost_little() {
        let base = noise(1, BLOCK + 100_000);
        let mut new = [&base[50_000..], b"new", &base[..50_000]].concat();
        new.iter_mut().step_by(100).for_each(|byte| *byte = byte.wrapping_add(8));
        assert!(round_trip(&base, &new) < 1000);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_patch_makes_the_new_layer(size in 0..9000_usize, mask: u8, pieces in prop::collection::vec((0..9000_usize, 0..600_usize, 0..20_usize), 0..12)) {
            let base: Vec<_> = noise(1, size).iter().map(|byte| byte & mask).collect();
            let piece = |&(start, copied, inserted): &(usize, usize, usize)| {
                base.iter().copied().skip(start).take(copied).chain(noise(start as u64, inserted))
            };
            round_trip(&base, &pieces.iter().flat_map(piece).collect::<Vec<_>>());
        }

        #[test]
        fn a_damaged_patch_never_panics(shifts: Vec<i64>, copied in prop::collection::vec(0..99_u32, 0..9), inserted: Vec<u32>, gaps: Vec<u32>) {
            let inserted = inserted.iter().map(|it| it >> (it % 32)).collect();
            let block = PatchBlock { shifts: shifts.iter().map(|it| it >> (it & 63)).collect(), copied, inserted, gaps, differences: vec![1; 9].into(), literals: vec![0; 9].into() };
            let (mut blocks, mut made) = (Vec::new(), Vec::new());
            patch::write_block(&block, &mut blocks).unwrap();
            let _ = patch::apply(&file_with(&[0; 99]), &zstd::encode_all(&blocks[..], 1).unwrap()[..], &mut made);
            prop_assert!(made.len() <= BLOCK);
        }
    }
}
