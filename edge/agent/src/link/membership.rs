//! Who the edge is: its key, the CA that it trusts, and whether it has joined.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use holdfast_common::process::BadSettings;
use holdfast_common::tasks::blocking;
use holdfast_common::tls::{CaId, as_pem, generate_key};
use holdfast_proto::sync::digest::{sha256, sha256_hex};
use holdfast_proto::token::JoinToken;
use rcgen::{KeyPair, PublicKeyData};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::keys::{Keys, Role};
use crate::data_dir::{DataDir, EDGE_KEY, HUB_CA, JOINED};

const MAX_TOKEN_FILE: u64 = 4096;
const MAX_EARLIER_TOKENS: usize = 16;

/// Where the join token comes from.
pub enum TokenSource {
    Text(String),
    File(PathBuf),
}

impl TokenSource {
    /// Finds the systemd credential `token`, if the unit has one.
    pub fn from_systemd() -> Option<Self> {
        let path = PathBuf::from(std::env::var_os("CREDENTIALS_DIRECTORY")?).join("token");
        path.exists().then_some(Self::File(path))
    }

    /// Reads and parses the token.
    pub fn read(&self) -> anyhow::Result<JoinToken> {
        match self {
            Self::Text(text) => text.parse().context("bad --token"),
            Self::File(path) => {
                let read = || {
                    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_TOKEN_FILE))?;
                    anyhow::Ok(text.parse()?)
                };
                read().with_context(|| format!("bad --token-file {}", path.display()))
            }
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Joined {
    node_name: String,
    /// Of the token that the key has joined with, or was made for.
    token_sha256: String,
    /// The hashes of the tokens of its earlier keys, newest first. A fleet's token knows a revoked device only by its
    /// key, so one that has stayed in the settings would let it in again.
    #[serde(default)]
    earlier_tokens: Vec<String>,
}

impl Joined {
    fn has_used(&self, token: &JoinToken) -> bool {
        let hash = sha256_hex(&token.secret);
        self.token_sha256 == hash || self.earlier_tokens.contains(&hash)
    }
}

/// What a data directory shows of a join, whole or not.
#[derive(Default)]
pub struct Enrolment {
    pub key: Option<Arc<KeyPair>>,
    pub node_name: Option<String>,
    /// Only while it is a member.
    pub ca_hash: Option<[u8; 32]>,
}

impl Enrolment {
    /// Reads what the directory holds. It changes nothing. What is damaged counts as absent.
    pub fn read(directory: &Path) -> Self {
        let Ok(data) = DataDir::open(directory) else { return Self::default() };
        let read = |name| data.read_secret(name).ok().flatten();
        Self {
            key: read(EDGE_KEY).and_then(|pem| Keys::parse(&pem).ok()).map(|keys| keys.current),
            node_name: read(JOINED)
                .and_then(|json| serde_json::from_slice::<Joined>(&json).ok())
                .map(|it| it.node_name),
            ca_hash: read(HUB_CA).and_then(|pem| CertificateDer::from_pem_slice(&pem).ok()).map(|ca| sha256(&ca)),
        }
    }
}

/// How the edge shows itself to the hub.
#[derive(Clone)]
pub enum Standing {
    Member {
        ca_hash: [u8; 32],
    },
    Joining(JoinToken),
    /// It has no token but the one that it was revoked with.
    Revoked,
}

/// The edge's name, key and standing, as its data directory keeps them.
pub struct Membership {
    pub(super) data: DataDir,
    pub node_name: String,
    keys: Keys,
    /// The key for the next connection.
    pub(super) in_use: Role,
    token: Option<TokenSource>,
    standing: Standing,
    joined: Joined,
}

impl Membership {
    /// Loads the membership, and makes a key if the edge has none and is still to join.
    pub fn load(data: DataDir, node_name: String, token: Option<TokenSource>) -> anyhow::Result<Self> {
        let damaged = |name| {
            format!("{} is damaged: delete the data directory and join with a new token", data.path(name).display())
        };
        let joined: Joined = data.read(JOINED)?.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        let standing = match (data.read(HUB_CA)?, &token) {
            (Some(pem), _) => Standing::Member {
                ca_hash: sha256(&CertificateDer::from_pem_slice(&pem).with_context(|| damaged(HUB_CA))?),
            },
            (None, Some(token)) => Standing::Joining(token.read().map_err(|error| BadSettings(format!("{error:#}")))?),
            (None, None) => {
                let advice = "give it --token or --token-file, from `holdfast-cloud token create`";
                bail!(BadSettings(format!("this edge has not joined: {advice}")))
            }
        };
        let is_member = matches!(standing, Standing::Member { .. });
        // The hub would take another name for a revocation, and the replica would be lost.
        ensure!(
            !is_member || joined.node_name.is_empty() || joined.node_name == node_name,
            "this data directory belongs to the edge {:?}, not to {node_name:?} (--node-name)",
            joined.node_name
        );
        let keys = match data.read_secret(EDGE_KEY)? {
            Some(pem) => Keys::parse(&pem).with_context(|| damaged(EDGE_KEY))?,
            None if is_member => bail!(damaged(EDGE_KEY)),
            None => {
                let keys = Keys::from(generate_key()?);
                data.write_secret(EDGE_KEY, keys.to_pem().as_bytes())?;
                keys
            }
        };
        Ok(Self { data, node_name, keys, in_use: Role::Current, token, standing, joined })
    }

    /// Whether the edge has been a member, and is none now.
    pub fn was_revoked(data: &DataDir) -> bool {
        data.path(JOINED).exists() && matches!(data.path(HUB_CA).try_exists(), Ok(false))
    }

    /// Gives the key for the next connection.
    pub fn key(&self) -> &KeyPair {
        self.keys.get(self.in_use).unwrap_or(&self.keys.current)
    }

    /// Turns to another key, after the hub has refused the one in use. False if it has refused all.
    pub fn try_another_key(&mut self) -> bool {
        let another = self.keys.after(self.in_use).filter(|_| self.has_joined());
        self.in_use = another.unwrap_or(Role::Current);
        another.is_some()
    }

    /// Begins with the current key again. What the hub has refused before a lost connection may not hold after it.
    pub fn try_current_key(&mut self) {
        self.in_use = Role::Current;
    }

    /// Makes the key that the hub has accepted the current one. If the hub `wants_another`, it gives the hash of the next.
    pub async fn settle_keys(&mut self, wants_another: bool) -> anyhow::Result<Option<String>> {
        if let Some(keys) = self.keys.after_accepting(self.in_use) {
            self.keep(keys).await?;
            self.in_use = Role::Current;
            tracing::info!("this edge has another key now");
        }
        if !wants_another {
            return Ok(None);
        }
        // Also if there is one already, since its write may not have been synced.
        let has_next = self.keys.get(Role::Next).is_some();
        self.keep(if has_next { self.keys.clone() } else { self.keys.with_next(generate_key()?) }).await?;
        Ok(self.keys.get(Role::Next).map(|next| sha256_hex(&next.subject_public_key_info())))
    }

    async fn keep(&mut self, keys: Keys) -> anyhow::Result<()> {
        let (data, pem) = (self.data.clone(), keys.to_pem());
        blocking(move || data.write_secret(EDGE_KEY, pem.as_bytes())).await?;
        self.keys = keys;
        Ok(())
    }

    /// Whether the edge is a member now.
    pub fn has_joined(&self) -> bool {
        matches!(self.standing, Standing::Member { .. })
    }

    /// Gives the edge's standing for the next connection. A revoked edge looks for a new token each time, so that
    /// replacing the token file is enough.
    pub fn standing(&mut self) -> Standing {
        if matches!(self.standing, Standing::Revoked)
            && let Some(token) = self.token.as_ref().and_then(|source| source.read().ok())
            && !self.joined.has_used(&token)
        {
            self.standing = Standing::Joining(token);
        }
        self.standing.clone()
    }

    /// Gives an edge that was revoked a new key for a new token, since its key may have been stolen. It does that once
    /// for each token, so that a join can be repeated after a lost reply.
    pub async fn prepare_to_join(&mut self, token: &JoinToken) -> anyhow::Result<()> {
        let last = self.joined.token_sha256.clone();
        if last.is_empty() || last == sha256_hex(&token.secret) {
            return Ok(());
        }
        let refusal = || BadSettings("this device was revoked after it had used that token; give it a new one".into());
        ensure!(!self.joined.has_used(token), refusal());
        self.keep(generate_key()?.into()).await?;
        let earlier = [last].into_iter().chain(self.joined.earlier_tokens.clone()).take(MAX_EARLIER_TOKENS);
        self.record(token, earlier.collect()).await
    }

    async fn record(&mut self, token: &JoinToken, earlier_tokens: Vec<String>) -> anyhow::Result<()> {
        let joined =
            Joined { node_name: self.node_name.clone(), token_sha256: sha256_hex(&token.secret), earlier_tokens };
        let (data, json) = (self.data.clone(), serde_json::to_vec(&joined)?);
        blocking(move || data.write(JOINED, &json)).await?;
        self.joined = joined;
        Ok(())
    }

    /// Records on disk that the hub has accepted the token, with the hub's CA.
    pub async fn join(&mut self, token: &JoinToken, ca: &CertificateDer<'_>) -> anyhow::Result<()> {
        self.record(token, self.joined.earlier_tokens.clone()).await?;
        let (data, pem) = (self.data.clone(), as_pem(ca));
        blocking(move || data.write(HUB_CA, pem.as_bytes())).await?;
        self.standing = Standing::Member { ca_hash: sha256(ca) };
        Ok(())
    }

    /// Has a member trust the hub's current CA from now on, and gives the one that it then has on disk. If the disk
    /// is full, it follows at a later connection.
    pub async fn follow(&mut self, ca: &CertificateDer<'_>) -> CaId {
        let current = sha256(ca);
        if let Standing::Member { ca_hash } = self.standing
            && ca_hash != current
        {
            let (data, pem) = (self.data.clone(), as_pem(ca));
            if let Err(error) = blocking(move || data.write(HUB_CA, pem.as_bytes())).await {
                tracing::warn!(error = format!("{error:#}"), "cannot keep the hub's new CA");
                return CaId::of(ca_hash);
            }
            tracing::info!("the hub has a new CA");
            self.standing = Standing::Member { ca_hash: current };
        }
        CaId::of(current)
    }

    /// Ends the membership, and removes the hub's CA from the disk.
    pub async fn revoke(&mut self) -> anyhow::Result<()> {
        self.standing = Standing::Revoked;
        let data = self.data.clone();
        spawn_blocking(move || data.remove(HUB_CA)).await?
    }
}
