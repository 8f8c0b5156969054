//! The index of images on disk. A pod with the pull policy `Always` cannot start offline without it, so it is written
//! twice, and each copy has a checksum.

use anyhow::ensure;
use holdfast_proto::images::Digest;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::index::Index;
use crate::data_dir::DataDir;

/// In the order of writing, so the first is never the older.
const FILES: [&str; 2] = ["images.json", "images-copy.json"];

/// This is a file format.
#[derive(Serialize, Deserialize)]
struct File {
    digest: Digest,
    index: Box<RawValue>,
}

fn read_one(data: &DataDir, name: &str) -> anyhow::Result<Option<Index>> {
    let Some(json) = data.read(name)? else { return Ok(None) };
    let File { digest, index } = serde_json::from_slice(&json)?;
    ensure!(digest == Digest::of(index.get().as_bytes()), "its checksum is wrong");
    Ok(Some(serde_json::from_str(index.get())?))
}

/// Reads the newest copy that is whole, and mends the other. `None` if there is none.
pub fn read(data: &DataDir) -> Option<Index> {
    let copies = FILES.map(|name| {
        read_one(data, name).inspect_err(|error| tracing::warn!(%error, "{name} is damaged")).unwrap_or_default()
    });
    let index = copies.iter().flatten().next()?;
    if copies[0] != copies[1]
        && let Err(error) = write(data, index)
    {
        tracing::warn!(error = %error.root_cause(), "cannot mend the index of images");
    }
    Some(index.clone())
}

/// Writes both copies.
pub fn write(data: &DataDir, index: &Index) -> anyhow::Result<()> {
    let index = to_raw_value(index)?;
    let json = serde_json::to_vec(&File { digest: Digest::of(index.get().as_bytes()), index })?;
    FILES.into_iter().try_for_each(|name| data.write(name, &json))
}

/// Removes both copies.
pub fn erase(data: &DataDir) {
    FILES.into_iter().for_each(|name| data.erase(name));
}

#[cfg(test)]
mod tests {
    use super::super::index::tests::pull;
    use super::*;

    #[test]
    fn damage_to_either_copy_loses_nothing_and_is_mended() {
        let directory = tempfile::tempdir().unwrap();
        let data = DataDir::open(directory.path()).unwrap();
        let mut index = Index::default();
        pull(&mut index, "till:1", &[("code", 1)]);
        write(&data, &index).unwrap();
        let whole = std::fs::read_to_string(data.path(FILES[0])).unwrap();
        for damaged in [String::new(), whole[..whole.len() / 2].into(), whole.replace("till:1", "till:3")] {
            for name in FILES {
                std::fs::write(data.path(name), &damaged).unwrap();
                assert_eq!(read(&data).as_ref(), Some(&index), "{name}: {damaged}");
            }
        }
    }
}
