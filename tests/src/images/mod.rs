//! Images, a real registry for them, and a played containerd for the tests that have no root.

pub mod containerd;
pub mod registry;
pub mod shop;
pub mod side_server;

use std::io::Write;

use bytes::Bytes;
use holdfast_proto::images::Digest;
use holdfast_proto::images::documents::MANIFEST;
use serde_json::{Value, json};

use crate::node::image::configuration;

/// That of this machine, as Go names it.
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Copy)]
pub enum Packing {
    Plain,
    Gzip,
    Zstd,
}

/// An image for one platform.
#[derive(Clone)]
pub struct Image {
    pub manifest: Bytes,
    /// Its configuration, and then its layers.
    pub blobs: Vec<Bytes>,
}

pub fn descriptor(media_type: &str, content: &[u8]) -> Value {
    json!({ "mediaType": media_type, "digest": Digest::of(content), "size": content.len() })
}

/// So many bytes that do not compress. The same seed gives the same start.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Packing {
    fn pack(self, layer: &[u8]) -> (&'static str, Vec<u8>) {
        match self {
            Self::Plain => ("", layer.into()),
            Self::Zstd => ("+zstd", zstd::encode_all(layer, 3).unwrap()),
            Self::Gzip => {
                let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
                packer.write_all(layer).unwrap();
                ("+gzip", packer.finish().unwrap())
            }
        }
    }
}

impl Image {
    /// `settings` has its `Cmd` and the like.
    pub fn new(layers: &[&[u8]], packing: Packing, settings: Value) -> Self {
        Self::mixed(&Vec::from_iter(layers.iter().map(|&layer| (layer, packing))), settings)
    }

    /// With a packing for each layer.
    pub fn mixed(layers: &[(&[u8], Packing)], settings: Value) -> Self {
        let config = configuration(&Vec::from_iter(layers.iter().map(|it| it.0)), settings).to_string();
        let packed: Vec<_> = layers.iter().map(|(layer, packing)| packing.pack(layer)).collect();
        let of_layer = |(suffix, blob): &(&str, Vec<u8>)| {
            descriptor(&format!("application/vnd.oci.image.layer.v1.tar{suffix}"), blob)
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": descriptor("application/vnd.oci.image.config.v1+json", config.as_bytes()),
            "layers": Vec::from_iter(packed.iter().map(of_layer)),
        });
        let blobs = [config.into()].into_iter().chain(packed.into_iter().map(|(_, blob)| blob.into()));
        Self { manifest: manifest.to_string().into(), blobs: blobs.collect() }
    }

    /// With gzipped layers, which need not be archives.
    pub fn of(layers: &[&[u8]]) -> Self {
        Self::new(layers, Packing::Gzip, json!({}))
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.manifest)
    }
}
