//! Gets a key that only this device's TPM 2.0 can give, by three commands of the TCG's "TPM 2.0 Library", part 3.
//!
//! It is an HMAC with a primary key of the endorsement hierarchy, whose seed outlasts `TPM2_Clear`. That primary key is
//! made persistent, so it needs no password that a hierarchy gets later. No policy names a PCR, so an update of the
//! firmware or the kernel changes nothing.

use std::fs::File;
use std::io::{Read, Write};

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use holdfast_replica::store::cipher::{Cipher, DataKey};

/// The kernel's resource manager. It unloads all transient objects when the file is closed.
pub const DEVICE: &str = "/dev/tpmrm0";

const WITH_SESSIONS: u16 = 0x8002;
const OWNER: u32 = 0x4000_0001;
const ENDORSEMENT: u32 = 0x4000_000b;
/// In the range for the endorsement hierarchy's primary keys.
const PERSISTENT: u32 = 0x8101_4846;
/// An authorization area with one empty password.
const NO_PASSWORD: [u8; 13] = [0, 0, 0, 9, 0x40, 0, 0, 9, 0, 0, 0, 0, 0];
const MAX_RESPONSE: usize = 4096;
/// What the HMAC is taken of. This is a file format, as is the key's template.
const LABEL: &[u8] = b"holdfast data key";

const HMAC: u16 = 0x05;
const KEYED_HASH: u16 = 0x08;
const SHA256: u16 = 0x0b;
const EMPTY: u16 = 0;

const FIXED_TPM: u32 = 1 << 1;
const FIXED_PARENT: u32 = 1 << 4;
const SENSITIVE_DATA_ORIGIN: u32 = 1 << 5;
const USER_WITH_AUTH: u32 = 1 << 6;
/// Without it a TPM counts a power cut after the key's use as a wrong guess, and locks after a few.
const NO_DA: u32 = 1 << 10;
const SIGN: u32 = 1 << 18;

#[derive(Debug, Clone, Copy)]
enum Command {
    EvictControl = 0x120,
    CreatePrimary = 0x131,
    Hmac = 0x155,
}

/// Makes a `TPM2B`.
fn sized(content: &[u8]) -> Vec<u8> {
    [&(content.len() as u16).to_be_bytes(), content].concat()
}

/// Gives the parameters of `TPM2_CreatePrimary`.
fn template() -> Vec<u8> {
    let attributes = FIXED_TPM | FIXED_PARENT | SENSITIVE_DATA_ORIGIN | USER_WITH_AUTH | NO_DA | SIGN;
    let (policy, scheme, unique) = (EMPTY, HMAC, EMPTY);
    let public = [KEYED_HASH, SHA256, (attributes >> 16) as u16, attributes as u16, policy, scheme, SHA256, unique];
    let (password, data, outside_info, no_pcrs) = (sized(b""), sized(b""), sized(b""), vec![0; 4]);
    [sized(&[password, data].concat()), sized(&public.map(u16::to_be_bytes).concat()), outside_info, no_pcrs].concat()
}

/// The device's TPM.
pub struct Tpm(File);

impl Tpm {
    /// Opens the resource manager.
    pub fn open() -> anyhow::Result<Self> {
        let device = File::options().read(true).write(true).open(DEVICE);
        Ok(Self(device.with_context(|| format!("cannot open {DEVICE}"))?))
    }

    /// Encrypts a key so that only this TPM can decrypt it. It fails unless the primary key is persistent.
    pub fn seal(&mut self, key: &DataKey) -> anyhow::Result<Vec<u8>> {
        self.persist()?;
        Ok(self.cipher(PERSISTENT)?.encrypt_key(key)?)
    }

    /// Gives the key in what `seal` has made.
    pub fn unseal(&mut self, sealed: &[u8]) -> anyhow::Result<DataKey> {
        // A TPM that was cleared has lost the persistent key. This boot can do without.
        let primary = self.persist().map(|()| PERSISTENT).or_else(|_| self.derive())?;
        self.cipher(primary)?.decrypt_key(sealed).context("this is not the TPM that has sealed the key")
    }

    /// Removes the persistent key.
    pub fn evict(&mut self) -> anyhow::Result<()> {
        self.call(Command::EvictControl, &[OWNER, PERSISTENT], &PERSISTENT.to_be_bytes()).map(drop)
    }

    fn persist(&mut self) -> anyhow::Result<()> {
        if self.cipher(PERSISTENT).is_err() {
            let primary = self.derive()?;
            self.call(Command::EvictControl, &[OWNER, primary], &PERSISTENT.to_be_bytes())?;
        }
        Ok(())
    }

    /// Gives a handle of the primary key, which is the same key each time.
    fn derive(&mut self) -> anyhow::Result<u32> {
        Ok(self.call(Command::CreatePrimary, &[ENDORSEMENT], &template())?.try_get_u32()?)
    }

    fn cipher(&mut self, primary: u32) -> anyhow::Result<Cipher> {
        let mut response =
            self.call(Command::Hmac, &[primary], &[&sized(LABEL)[..], &SHA256.to_be_bytes()].concat())?;
        let (_length, _digest_length) = (response.try_get_u32()?, response.try_get_u16()?);
        Ok(Cipher::new(response.first_chunk().context("the TPM's answer is cut short")?))
    }

    /// Gives what follows the response's header.
    fn call(&mut self, command: Command, handles: &[u32], parameters: &[u8]) -> anyhow::Result<Bytes> {
        let handles: Vec<_> = handles.iter().flat_map(|handle| handle.to_be_bytes()).collect();
        let body = [&(command as u32).to_be_bytes()[..], &handles, &NO_PASSWORD, parameters].concat();
        let length = (size_of::<u16>() + size_of::<u32>() + body.len()) as u32;
        self.0.write_all(&[&WITH_SESSIONS.to_be_bytes()[..], &length.to_be_bytes(), &body].concat())?;
        let mut response = vec![0; MAX_RESPONSE];
        let length = self.0.read(&mut response)?;
        let mut response = Bytes::from(response).slice(..length);
        let (_tag, _length, code) = (response.try_get_u16()?, response.try_get_u32()?, response.try_get_u32()?);
        ensure!(code == 0, "the TPM refuses {command:?} with the code {code:#x}");
        Ok(response)
    }
}
