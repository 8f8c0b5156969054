//! How a sealed device encrypts what it stores. This is a file format.
//!
//! It wraps a value with its checksum, so encrypted values and clear ones can lie side by side while a file is migrated.

use std::borrow::Cow;
use std::sync::Arc;

use holdfast_proto::sync::digest::sha256;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::SystemRandom;

use super::{Error, Result};

/// An encrypted value is this, a random nonce, and the output of ChaCha20-Poly1305.
pub const MAGIC: &[u8; 8] = b"\xffsealed1";

/// The key that a TPM seals.
pub type DataKey = [u8; 32];

fn random<const N: usize>() -> Result<[u8; N]> {
    let random = ring::rand::generate(&SystemRandom::new());
    Ok(random.map_err(|_| Error::Failed("the system gives no random numbers".into()))?.expose())
}

/// Encrypts with a data key. The default has none, and leaves values as they are.
#[derive(Clone, Default)]
pub struct Cipher(Option<Arc<LessSafeKey>>);

impl Cipher {
    /// Makes a new data key.
    pub fn generate_key() -> Result<DataKey> {
        random()
    }

    /// Makes a cipher with this key.
    pub fn new(key: &DataKey) -> Self {
        let key = UnboundKey::new(&CHACHA20_POLY1305, key).expect("a data key has the algorithm's length");
        Self(Some(LessSafeKey::new(key).into()))
    }

    /// Whether it encrypts at all.
    pub fn has_key(&self) -> bool {
        self.0.is_some()
    }

    /// Gives what is stored for a value.
    pub fn encrypt<'a>(&self, value: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        if self.has_key() { self.encrypt_with(random()?, value) } else { Ok(value.into()) }
    }

    /// Encrypts a data key. The nonce comes from its hash, so the same key always gives the same bytes.
    pub fn encrypt_key(&self, key: &DataKey) -> Result<Vec<u8>> {
        let hash = sha256(key);
        Ok(self.encrypt_with(std::array::from_fn(|place| hash[place]), key)?.into())
    }

    fn encrypt_with<'a>(&self, nonce: [u8; NONCE_LEN], value: &[u8]) -> Result<Cow<'a, [u8]>> {
        let key = self.0.as_ref().ok_or_else(|| Error::Failed("there is no key to encrypt with".into()))?;
        let mut stored = [MAGIC, &nonce[..], value].concat();
        let content = &mut stored[MAGIC.len() + NONCE_LEN..];
        let tag = key.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), content);
        stored.extend(tag.map_err(|_| Error::Failed("a value is too large to encrypt".into()))?.as_ref());
        Ok(stored.into())
    }

    /// Gives the value for what is stored, whether that is encrypted or not.
    pub fn decrypt<'a>(&self, stored: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        let Some(encrypted) = stored.strip_prefix(MAGIC) else { return Ok(stored.into()) };
        let decrypt = || {
            let (nonce, content) = encrypted.split_first_chunk()?;
            let (key, mut value) = (self.0.as_ref()?, content.to_vec());
            let length = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut value).ok()?.len();
            value.truncate(length);
            Some(value.into())
        };
        decrypt().ok_or(Error::Damaged("a value cannot be decrypted"))
    }

    /// Gives a data key that this cipher has encrypted. Unlike a value, it is not taken in the clear.
    pub fn decrypt_key(&self, stored: &[u8]) -> Option<DataKey> {
        self.decrypt(stored).ok().filter(|_| stored.starts_with(MAGIC))?.as_ref().try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_data_key_comes_only_from_the_cipher_that_has_encrypted_it() {
        let cipher = Cipher::new(&[1; 32]);
        let stored = cipher.encrypt_key(&[7; 32]).unwrap();
        assert_eq!(stored, cipher.encrypt_key(&[7; 32]).unwrap());
        assert_eq!(cipher.decrypt_key(&stored), Some([7; 32]));
        assert_eq!(Cipher::new(&[2; 32]).decrypt_key(&stored), None);
        assert_eq!(cipher.decrypt_key(&[7; 32]), None);
    }

    #[test]
    fn only_its_own_key_reads_a_value_and_no_change_goes_unnoticed() {
        let (cipher, mut random) = (Cipher::new(&[1; 32]), fastrand::Rng::with_seed(1));
        for length in 0..100 {
            let value: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(length).collect();
            let mut stored = cipher.encrypt(&value).unwrap().into_owned();
            assert_ne!(stored, *cipher.encrypt(&value).unwrap());
            assert_eq!(*cipher.decrypt(&stored).unwrap(), value);
            assert_eq!(*cipher.decrypt(&value).unwrap(), value);
            assert!(Cipher::new(&[2; 32]).decrypt(&stored).is_err() && Cipher::default().decrypt(&stored).is_err());

            let place = random.usize(MAGIC.len()..stored.len());
            assert!(cipher.decrypt(&stored[..place]).is_err());
            stored[place] ^= 1;
            assert!(cipher.decrypt(&stored).is_err());
        }
    }
}
