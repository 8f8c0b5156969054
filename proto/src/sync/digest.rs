//! Digests: sums of hashes, so that they ignore order and follow a change without a scan.

use prost::Message;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Version;
use crate::wire::Kinds;

/// The most buckets that a set is split into.
pub const MAX_BUCKETS: usize = 8192;

/// The sum of the hashes of a set's objects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest(pub u64);

impl Digest {
    /// Adds an object to the sum.
    pub fn add(&mut self, key: &[u8], hash: u64) {
        self.0 = self.0.wrapping_add(xxh3_64_with_seed(key, hash));
    }

    /// Takes an object that was added out of the sum.
    pub fn remove(&mut self, key: &[u8], hash: u64) {
        self.0 = self.0.wrapping_sub(xxh3_64_with_seed(key, hash));
    }

    /// Adds what a metadata-only read shows of an object.
    pub fn add_identity(&mut self, key: &str, uid: &str, version: Version) {
        self.add(key.as_bytes(), xxh3_64_with_seed(uid.as_bytes(), version));
    }
}

/// Digests of parts of a set, to find where two sets differ.
pub struct Buckets(Vec<Digest>);

impl Buckets {
    /// Makes `count` empty buckets, but at least one and at most `MAX_BUCKETS`.
    pub fn new(count: usize) -> Self {
        Self(vec![Digest::default(); count.clamp(1, MAX_BUCKETS)])
    }

    /// Makes empty buckets for `count` objects, about one for every 16.
    pub fn for_objects(count: usize) -> Self {
        Self::new(count / 16)
    }

    /// Gives the bucket that `key` belongs to.
    pub fn index(&self, key: &[u8]) -> usize {
        Self::index_among(self.0.len(), key)
    }

    /// Gives the bucket that `key` belongs to, if there are `count` of them.
    pub fn index_among(count: usize, key: &[u8]) -> usize {
        (xxh3_64(key) % count.max(1) as u64) as usize
    }

    /// Adds an object to its bucket.
    pub fn add(&mut self, key: &[u8], hash: u64) {
        let index = self.index(key);
        self.0[index].add(key, hash);
    }

    /// Gives the digest of each bucket, in order.
    pub fn sums(&self) -> Vec<u64> {
        self.0.iter().map(|digest| digest.0).collect()
    }
}

impl Kinds {
    /// Gives a hash of the kinds, without the printer and the warnings.
    pub fn digest(&self) -> u64 {
        xxh3_64(&Self { printer: 0, warnings: Vec::new(), ..self.clone() }.encode_to_vec())
    }

    /// Gives a hash of the warnings, if there are any.
    pub fn warnings_hash(&self) -> Option<u64> {
        (!self.warnings.is_empty()).then(|| xxh3_64(self.warnings.join("\n").as_bytes()))
    }

    /// Whether rows that were made by `printer` must be made again.
    pub fn outdates(&self, printer: u64) -> bool {
        printer != 0 && printer != self.printer
    }
}

/// Gives a fast hash, which does not withstand an attacker.
pub fn hash(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// Gives the SHA-256 of `bytes`. It is for secrets and keys, where a hash must withstand an attacker.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    hash
}

/// Gives the SHA-256 of `bytes` in lower-case hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(sha256(bytes))
}

/// Gives a UID that is the same for the same seed, for an object that the cluster does not have.
pub fn uid_from(seed: &str) -> String {
    let hash = sha256_hex(seed.as_bytes());
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hash[part]).join("-")
}

/// Gives the `ETag` that the apiserver puts on an OpenAPI document.
pub fn entity_tag(document: &[u8]) -> String {
    format!("\"{}\"", hex::encode_upper(ring::digest::digest(&ring::digest::SHA512, document)))
}
