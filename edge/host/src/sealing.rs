//! The data key: `join` has the TPM seal it, and `holdfast-edge unseal` puts it into memory for the agent.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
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

fn seal_again(data: &DataDir, key: &DataKey) -> anyhow::Result<()> {
    write_sealed(data, key)?;
    data.overwrite(CLEAR_KEY, || data.remove(CLEAR_KEY))
}

/// Keeps a recovered key for the next boot, which may be offline. So it lies in the clear if no TPM can seal it.
fn keep_recovered(data: &DataDir, key: &DataKey) {
    if seal_again(data, key).is_err()
        && let Err(error) = checksum().encrypt_key(key).map_err(Into::into).and_then(|it| data.write(CLEAR_KEY, &it))
    {
        say(format_args!("Warning: the next boot needs another recovery: {error:#}"));
    }
}

fn key_of_tpm(data: &DataDir) -> anyhow::Result<DataKey> {
    Tpm::open()?.unseal(&data.read(SEALED_KEY)?.with_context(|| format!("{SEALED_KEY} is missing"))?)
}

fn key_on_device(data: &DataDir) -> anyhow::Result<DataKey> {
    clear_key(data).map_or_else(|| key_of_tpm(data), Ok)
}

/// Has the TPM seal the key that is in use, unless it would give one at the next boot.
fn mend(data: &DataDir) -> anyhow::Result<()> {
    if data.path(CLEAR_KEY).exists() || key_of_tpm(data).is_err() {
        seal_again(data, &clear_key(data).map_or_else(|| data.data_key(), Ok)?)?;
    }
    Ok(())
}

async fn key_on_device_by(data: &DataDir, deadline: Instant) -> anyhow::Result<DataKey> {
    loop {
        match key_on_device(data) {
            Err(_) if Instant::now() < deadline => sleep(TPM_INTERVAL).await,
            outcome => return outcome,
        }
    }
}

async fn find_key(data: &DataDir, cloud: Option<&str>) -> anyhow::Result<DataKey> {
    let start = Instant::now();
    let (why, cloud) = match (key_on_device_by(data, start + TPM_PATIENCE).await, cloud) {
        (Err(why), Some(cloud)) => (format!("{why:#}"), cloud),
        (outcome, _) => return outcome,
    };
    // It is parsed only here. systemd would repeat this for ever over a bad setting, which the agent itself stops at.
    let cloud: Address = cloud.parse().map_err(|fault| anyhow!("{why}, and --cloud is wrong: {fault}"))?;
    match recovery::request(data, &cloud, &why).await {
        Ok(key) => {
            say("The hub has given the data key back.");
            keep_recovered(data, &key);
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
pub(crate) async fn provide_key(data_dir: &Path, cloud: Option<&str>) -> anyhow::Result<()> {
    if !is_sealed(data_dir) {
        return Ok(());
    }
    let data = DataDir::open(data_dir)?;
    if !data.cipher().has_key() {
        let advice = || {
            format!(
                "cannot unseal the data key; approve its recovery in the EdgeNode, or else run `holdfast-edge reset`, \
                 delete {} if it is still there, and join again",
                data.path("").display()
            )
        };
        hand_to_agent(&find_key(&data, cloud).await.with_context(advice)?)?;
    }
    Ok(())
}

/// Provides the data key before a start of the agent, and sees to it that the next boot has it too.
pub async fn unseal(data_dir: &Path, cloud: Option<&str>) -> anyhow::Result<()> {
    provide_key(data_dir, cloud).await?;
    if is_sealed(data_dir)
        && let Err(error) = mend(&DataDir::open(data_dir)?)
    {
        say(format_args!("Warning: the TPM cannot seal the data key: {error:#}"));
    }
    Ok(())
}

/// Takes out of the TPM what `seal` has stored there. With an owner's password it stays, and does no harm.
pub(crate) fn release_tpm(data_dir: &Path) {
    if is_sealed(data_dir) && Tpm::open().and_then(|mut tpm| tpm.evict()).is_ok() {
        say("Removed Holdfast's key from the TPM");
    }
}
