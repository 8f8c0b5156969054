//! What an `EdgeNode` keeps so that a sealed device can get its data key back, and who is given it.

use base64::prelude::*;
use holdfast_proto::wire;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_key_hash;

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
    /// To give the data key to the device that asks, set it to the time that the condition RecoveryRequested names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approved_request: Option<Time>,
}

impl Recovery {
    /// Takes what an edge has sent, unless that is malformed.
    pub fn of(told: &wire::Recovery) -> Option<Self> {
        (is_key_hash(&told.key_sha256) && told.encrypted_data_key.len() <= MAX_ENCRYPTED).then(|| Self {
            key_sha256: told.key_sha256.clone(),
            encrypted_data_key: BASE64_STANDARD.encode(&told.encrypted_data_key),
            approved_request: None,
        })
    }

    /// Whether it has what an edge has `told`.
    pub fn has(&self, told: &Self) -> bool {
        self.key_sha256 == told.key_sha256 && self.encrypted_data_key == told.encrypted_data_key
    }

    /// Gives the answer to the request that began at that time, if it is approved. So an approval that stays in Git or
    /// comes back from a backup opens nothing.
    pub fn answer(self, requested_at: &Time) -> Option<wire::Recovery> {
        let encrypted_data_key = BASE64_STANDARD.decode(self.encrypted_data_key).unwrap_or_default().into();
        let is_approved = self.approved_request.as_ref() == Some(requested_at);
        is_approved.then_some(wire::Recovery { key_sha256: self.key_sha256, encrypted_data_key })
    }
}
