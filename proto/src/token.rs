//! Join tokens: `hf1-`, then the hash of the hub's CA, a secret and a checksum, in hex.

use std::str::FromStr;

use ring::rand::{SecureRandom, SystemRandom};

use crate::sync::digest::sha256;
use crate::{Malformed, malformed};

const PREFIX: &str = "hf1-";

/// A token with which a device joins the hub. It has neither `Debug` nor `Display`, so that it cannot slip into a log.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinToken {
    pub ca_hash: [u8; 32],
    pub secret: [u8; 16],
}

impl JoinToken {
    /// Makes a token with a random secret, for the CA with this certificate.
    pub fn generate(ca_der: &[u8]) -> std::io::Result<Self> {
        let mut secret = [0; 16];
        SystemRandom::new().fill(&mut secret).map_err(|_| std::io::Error::other("no random numbers"))?;
        Ok(Self { ca_hash: sha256(ca_der), secret })
    }

    /// Gives the token as text, with its secret.
    pub fn reveal(&self) -> String {
        let content = [&self.ca_hash[..], &self.secret].concat();
        format!("{PREFIX}{}{}", hex::encode(&content), hex::encode(&sha256(&content)[..2]))
    }
}

impl FromStr for JoinToken {
    type Err = Malformed;

    /// Takes the token as an editor may have saved it: with a byte-order mark or space around it.
    fn from_str(text: &str) -> Result<Self, Malformed> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let digits = text.strip_prefix(PREFIX).ok_or_else(|| malformed!("a join token starts with {PREFIX:?}"))?;
        let token = hex::decode(digits).ok().and_then(|bytes| {
            let (ca_hash, rest) = bytes.split_first_chunk()?;
            Some(Self { ca_hash: *ca_hash, secret: *rest.first_chunk()? })
        });
        token
            .filter(|token| token.reveal() == text)
            .ok_or_else(|| malformed!("the join token is cut short or mistyped; copy it again"))
    }
}
