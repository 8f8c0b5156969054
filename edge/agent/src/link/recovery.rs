//! How a sealed device gets its data key back when its TPM fails.
//!
//! The disk has a recovery key in the clear, and the `EdgeNode` has the data key encrypted with that. Neither is of use
//! without the other. The hub gives its part only to one who proves the recovery key, and whom an admin has approved.

use anyhow::{Context, bail};
use holdfast_common::process::one_line;
use holdfast_common::tls::{self, generate_key};
use holdfast_proto::sync::digest::{sha256, sha256_hex};
use holdfast_proto::wire::{Body, Reason, Recovery, RecoveryRequest};
use holdfast_replica::store::cipher::{Cipher, DataKey};
use rcgen::{KeyPair, PublicKeyData};

use super::dial::Address;
use super::exchange::exchange;
use super::keys::{Keys, Role};
use super::membership::Enrolment;
use crate::data_dir::DataDir;

const KEY: &str = "recovery.key";

/// `None` if the file is missing or damaged.
fn read_keys(data: &DataDir) -> anyhow::Result<Option<Keys>> {
    Ok(data.read(KEY)?.and_then(|pem| Keys::parse(&pem).ok()))
}

/// How it is derived is a format of what clusters store.
fn cipher(key: &KeyPair) -> Cipher {
    Cipher::new(&sha256(key.serialized_der()))
}

/// The key before it is kept, since the cluster may not hear of this one, or be restored to before that.
fn make_key(data: &DataDir, earlier: Option<Keys>) -> anyhow::Result<Keys> {
    let keys = match earlier {
        Some(earlier) => earlier.with_next(generate_key()?).after_accepting(Role::Next).unwrap_or(earlier),
        None => generate_key()?.into(),
    };
    data.write(KEY, keys.to_pem().as_bytes())?;
    Ok(keys)
}

/// Gives what the cluster is to keep for a sealed directory, after the hub has `accepted` one of the edge's keys. The
/// recovery key is replaced along with that, so that earlier copies of the disk can ask for nothing.
pub(super) fn for_cluster(data: &DataDir, accepted: Role) -> anyhow::Result<Recovery> {
    let key = match read_keys(data)? {
        Some(keys) if accepted != Role::Next => keys.current,
        earlier => make_key(data, earlier)?.current,
    };
    Ok(Recovery {
        key_sha256: sha256_hex(&key.subject_public_key_info()),
        encrypted_data_key: cipher(&key).encrypt_key(&data.data_key()?)?.into(),
    })
}

/// Asks the hub for the data key, once with each recovery key at most. `cause` tells the admin why.
pub async fn request(data: &DataDir, cloud: &Address, cause: &str) -> anyhow::Result<DataKey> {
    let Enrolment { node_name, ca_hash, .. } = Enrolment::read(&data.path(""));
    let (node_name, ca_hash) = node_name.zip(ca_hash).context("this device has not joined")?;
    let keys = read_keys(data)?.with_context(|| format!("{KEY} is missing or damaged"))?;
    let request = Body::RecoveryRequest(RecoveryRequest { node_name, cause: format!("{cause:.200}") });
    let (mut key, mut previous) = (&keys.current, keys.get(Role::Previous));
    loop {
        let refusal = match exchange(cloud, tls::edge_config(key, ca_hash)?, request.clone()).await?.0 {
            Some(Body::Recovery(Recovery { encrypted_data_key, .. })) => {
                return cipher(key).decrypt_key(&encrypted_data_key).context("the encryptedDataKey is damaged");
            }
            Some(Body::Refusal(refusal)) => refusal,
            _ => bail!("the hub speaks a protocol that this edge does not"),
        };
        let another = previous.take().filter(|_| refusal.reason() == Reason::Revoked);
        key = another.with_context(|| format!("the cloud says: {}", one_line(&refusal.message)))?;
    }
}
