//! Unpacks and packs layers.

use std::io::{self, BufRead, BufReader, Read, Write};

use flate2::bufread::MultiGzDecoder;

/// The media type of a layer that Holdfast has packed.
pub const ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
/// A layer that is larger when unpacked crosses the link as the registry has it.
pub const MAX_UNPACKED: u64 = 4 << 30;
/// What Holdfast packs can be read with 8 MiB of memory.
const WINDOW_LOG: u32 = 23;
/// A layer that needs more than 32 MiB to be read is no base for a patch.
const MAX_WINDOW_LOG: u32 = 25;

/// Unpacks a zstd stream, within a bound on memory.
pub fn unzstd(packed: impl Read) -> io::Result<impl Read> {
    let mut decoder = zstd::Decoder::new(packed)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    Ok(decoder)
}

/// Unpacks a layer. As containerd does, it goes by the first bytes, since a media type is often wrong.
pub fn unpack<'a>(layer: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut layer = BufReader::with_capacity(64 << 10, layer);
    Ok(match layer.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Box::new(unzstd(layer)?),
        _ => Box::new(layer),
    })
}

/// Makes a writer that packs with zstd. From level 9 on it looks as far back as a device can.
pub fn packer<W: Write>(packed: W, level: i32) -> io::Result<zstd::Encoder<'static, W>> {
    let mut encoder = zstd::Encoder::new(packed, level)?;
    if level >= 9 {
        encoder.window_log(WINDOW_LOG)?;
    }
    Ok(encoder)
}

/// Copies an unpacked layer. It fails for one that is too large.
pub fn copy(unpacked: impl Read, to: &mut impl Write) -> io::Result<()> {
    match io::copy(&mut unpacked.take(MAX_UNPACKED + 1), to)? {
        ..=MAX_UNPACKED => Ok(()),
        _ => Err(io::Error::other("the layer is too large when unpacked")),
    }
}
