//! The data key: `join` has the TPM seal it, and `holdfast-edge unseal` puts it into memory for the agent.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_agent::data_dir::{DATA_KEY, DataDir, UNSEALED, is_sealed};
use holdfast_agent::link::{Address, recovery};
use holdfast_agent::sealing::CLEAR_KEY;
use holdfast_replica::store::cipher::{Cipher, DataKey};
use tokio::time::{Instant, sleep};

use crate::places::RUNTIME_DIRS;
use crate::system::say;
use crate::tpm::Tpm;

/// The file in the data directory with the sealed key.
const SEALED_KEY: &str = "data.key.tpm";
/// The TPM's driver may be loaded late in a boot.
const TPM_PATIENCE: Duration = Duration::from_secs(10);
/// A run that fails takes this long. systemd repeats it, and each time costs the link a handshake.
const FAILED_RUN: Duration = Duration::from_secs(50);
const TPM_INTERVAL: Duration = Duration::from_secs(1);

/// The file stays root's, so the agent needs its mode. The directory keeps all others out.
fn hand_to_agent(key: &DataKey) -> anyhow::Result<()> {
    DataDir::create(RUNTIME_DIRS[0].as_ref())?.write_with(DATA_KEY, key, Permissions::from_mode(0o644))
}

fn write_sealed(data: &DataDir, key: &DataKey) -> anyhow::Result<()> {
    let sealed = Tpm::open()?.seal(key)?;
    ensure!(Tpm::open()?.unseal(&sealed)? == *key, "the TPM does not give back what it has sealed");
    data.write(SEALED_KEY, &sealed)
}

/// Gives a data directory a new data key, which the agent uses from its next start. After an error it is not sealed.
pub(crate) fn seal(data: &DataDir) -> anyhow::Result<()> {
    let key = Cipher::generate_key()?;
    write_sealed(data, &key)?;
    hand_to_agent(&key)?;
    data.link(UNSEALED, RUNTIME_DIRS[0].as_ref())
}

/// It hides nothing, but tells a damaged file or another one from a key.
fn checksum() -> Cipher {
    Cipher::new(&DataKey::default())
}

fn clear_key(data: &DataDir) -> Option<DataKey> {
    checksum().decrypt_key(&data.read(CLEAR_KEY).ok()??)
}

/// Keeps a key for the next boot, which may be offline. So it lies in the clear while no TPM can seal it.
fn keep(data: &DataDir, key: &DataKey) {
    let keep = || {
        let Err(error) = write_sealed(data, key) else { return data.overwrite(CLEAR_KEY, || data.remove(CLEAR_KEY)) };
        say(format_args!("Warning: this device is not sealed: {error:#}"));
        // A second write would leave a copy that is never overwritten.
        if clear_key(data).is_some() { Ok(()) } else { data.write(CLEAR_KEY, &checksum().encrypt(key)?) }
    };
    if let Err(error) = keep() {
        say(format_args!("Warning: {error:#}"));
    }
}

fn key_on_device(data: &DataDir) -> anyhow::Result<DataKey> {
    if let Some(key) = clear_key(data) {
        keep(data, &key);
        return Ok(key);
    }
    Tpm::open()?.unseal(&data.read(SEALED_KEY)?.with_context(|| format!("{SEALED_KEY} is missing"))?)
}

async fn key_on_device_by(data: &DataDir, deadline: Instant) -> anyhow::Result<DataKey> {
    loop {
        match key_on_device(data) {
            Err(_) if Instant::now() < deadline => sleep(TPM_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

async fn find_key(data: &DataDir, cloud: Option<&Address>) -> anyhow::Result<DataKey> {
    let start = Instant::now();
    let (why, cloud) = match (key_on_device_by(data, start + TPM_PATIENCE).await, cloud) {
        (Err(why), Some(cloud)) => (format!("{why:#}"), cloud),
        (outcome, _) => return outcome,
    };
    match recovery::request(data, cloud, &why).await {
        Ok(key) => {
            say("The hub has given the data key back.");
            keep(data, &key);
            Ok(key)
        }
        Err(refusal) => {
            say(format_args!("Cannot unseal the data key ({why}), nor recover it ({refusal:#})"));
            key_on_device_by(data, start + FAILED_RUN).await
        }
    }
}

/// Makes the data key available until the next boot, unless it is already or the directory is not sealed. If the TPM
/// does not give it, the hub at `cloud` is asked.
pub async fn unseal(data_dir: &Path, cloud: Option<&Address>) -> anyhow::Result<()> {
    if !is_sealed(data_dir) {
        return Ok(());
    }
    let data = DataDir::open(data_dir)?;
    if data.cipher().has_key() {
        return Ok(());
    }
    let advice = "cannot unseal the data key; approve its recovery in the EdgeNode, or run `holdfast-edge reset`";
    hand_to_agent(&find_key(&data, cloud).await.context(advice)?)
}

/// Takes out of the TPM what `seal` has stored there. With an owner's password it stays, and does no harm.
pub(crate) fn release_tpm(data_dir: &Path) {
    if is_sealed(data_dir) && Tpm::open().and_then(|mut tpm| tpm.evict()).is_ok() {
        say("Removed Holdfast's key from the TPM");
    }
}
