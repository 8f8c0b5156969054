//! What an `EdgeNode` keeps so that a sealed device can get its data key back, and who is given it.

use base64::prelude::*;
use holdfast_proto::images::Digest;
use holdfast_proto::wire;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The type of the condition that says whether a device asks for its data key.
pub const RECOVERY_REQUESTED: &str = "RecoveryRequested";
/// An encrypted key has 68 bytes.
const MAX_ENCRYPTED: usize = 256;

/// For a sealed device whose TPM fails.
#[derive(Debug, Clone, Default, JsonSchema, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recovery {
    /// The hash of the recovery key, which is on the device's disk.
    pub key_sha256: String,
    /// The data key, in base64. Only the recovery key decrypts it.
    pub encrypted_data_key: String,
    /// Set it to give the data key to whoever has that disk. The hub removes it when the device is connected.
    // As null it is removed by the patch that stores the rest.
    pub approved: Option<bool>,
}

impl Recovery {
    /// Takes what an edge has sent, unless that is malformed.
    pub fn of(told: &wire::Recovery) -> Option<Self> {
        let is_hash = Digest::from_hex(&told.key_sha256).is_some_and(|hash| hash.hex() == told.key_sha256);
        (is_hash && told.encrypted_data_key.len() <= MAX_ENCRYPTED).then(|| Self {
            key_sha256: told.key_sha256.clone(),
            encrypted_data_key: BASE64_STANDARD.encode(&told.encrypted_data_key),
            approved: None,
        })
    }

    /// Whether it is as it should be while the edge that has `told` that is connected. The encrypted key differs each
    /// time, and is not compared.
    pub fn stands_for(&self, told: &Self) -> bool {
        self.key_sha256 == told.key_sha256 && self.approved.is_none()
    }

    /// Gives the answer to a request, if that is approved.
    pub fn if_approved(self) -> Option<wire::Recovery> {
        let encrypted_data_key = BASE64_STANDARD.decode(self.encrypted_data_key).unwrap_or_default().into();
        (self.approved == Some(true)).then_some(wire::Recovery { key_sha256: self.key_sha256, encrypted_data_key })
    }
}
