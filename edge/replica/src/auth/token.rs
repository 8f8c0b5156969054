//! Tokens, as the store keeps them. These are a file format: never reuse a tag.

use holdfast_proto::sync::digest::sha256;
use prost::Message;

use super::caller::{AccountKey, Caller};

/// The SHA-256 of a bearer token.
pub type TokenHash = [u8; 32];

/// Gives the hash by which a token is looked up.
pub fn hash_of(token: &str) -> TokenHash {
    sha256(token.as_bytes())
}

/// A bearer token that the apiserver has accepted.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Token {
    #[prost(string, tag = "1")]
    pub token: String,
    /// Its owner's [`super::Account::key`].
    #[prost(string, tag = "2")]
    pub account: String,
    /// The UID of the pod that it is bound to, if any.
    #[prost(string, tag = "3")]
    pub pod: String,
    /// Higher for one that was seen later. The clock cannot be trusted for that.
    #[prost(uint64, tag = "4")]
    pub serial: u64,
}

impl Token {
    /// Gives the token's owner.
    pub fn caller(&self) -> Caller {
        Caller::Account(AccountKey(self.account.clone()))
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a token of {}", self.account)
    }
}

/// The apiserver's reply to a TokenRequest of the kubelet.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Issued {
    /// The UID of the pod that it is bound to.
    #[prost(string, tag = "1")]
    pub pod: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub json: bytes::Bytes,
}

impl std::fmt::Debug for Issued {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a token for the pod {}", self.pod)
    }
}
