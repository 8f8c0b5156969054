//! What the agent knows of each repository, and the rules for answering from that. It has no socket and no clock.

use std::collections::BTreeMap;

use holdfast_proto::images::documents::Image;
use holdfast_proto::images::{Digest, ImageName, Version};
use serde::{Deserialize, Serialize};

const MAX_ACCEPTED: usize = 16;
const MAX_DIRECT: usize = 256;

/// A slow, salted hash of credentials. It cannot be shown to a registry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint(pub String);

/// What a name has meant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub name: ImageName,
    pub image: Image,
    /// It has been whole on this device, in the store or in containerd.
    pub has_arrived: bool,
    pub is_sandbox: bool,
}

/// Why containerd pulls from a repository by itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Direct {
    pub reason: String,
    /// The hub cannot carry it at all, so an outage of the link changes nothing.
    pub holds_offline: bool,
}

/// All that is kept beside the blobs. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Index {
    pub salt: String,
    /// The last that was asked for comes last.
    pub records: Vec<Record>,
    /// By repository, the credentials that the registry has accepted at their last check.
    pub accepted: BTreeMap<String, Vec<Fingerprint>>,
    /// By repository.
    pub direct: BTreeMap<String, Direct>,
}

impl Index {
    /// Gives a repository's records, the newest first.
    pub fn in_repository(&self, name: &ImageName) -> impl Iterator<Item = &Record> + Clone {
        let repository = name.repository();
        self.records.iter().rev().filter(move |record| record.name.repository() == repository)
    }

    fn meanings(&self, name: &ImageName) -> impl Iterator<Item = &Record> + Clone {
        let is_meant = |it: &&Record| it.name == *name || name.version == Version::Digest(it.image.root().digest);
        self.in_repository(name).filter(is_meant)
    }

    /// Gives what the registry has last said of a name.
    pub fn newest(&self, name: &ImageName) -> Option<&Record> {
        self.meanings(name).next()
    }

    /// Gives what a name means without the registry. A version whose download was cut short must not replace one that runs.
    pub fn offline(&self, name: &ImageName) -> Option<&Record> {
        self.meanings(name).find(|record| record.has_arrived).or_else(|| self.newest(name))
    }

    /// Whether the registry has accepted these credentials for the repository, when they were last checked.
    pub fn accepts(&self, name: &ImageName, credentials: &Fingerprint) -> bool {
        self.accepted.get(&name.repository()).is_some_and(|all| all.contains(credentials))
    }

    /// Takes in the registry's answer, and gives its record.
    pub fn note_answer(
        &mut self,
        name: &ImageName,
        image: Image,
        is_sandbox: bool,
        credentials: &Fingerprint,
    ) -> Record {
        let has_arrived = self.in_repository(name).any(|it| it.image == image && it.has_arrived);
        self.records.retain(|it| it.name != *name || it.image != image);
        let record = Record { name: name.clone(), image, has_arrived, is_sandbox };
        self.records.push(record.clone());
        self.direct.remove(&name.repository());
        let accepted = self.accepted.entry(name.repository()).or_default();
        if !accepted.contains(credentials) {
            accepted.insert(0, credentials.clone());
            accepted.truncate(MAX_ACCEPTED);
        }
        record
    }

    /// Takes in that the registry has refused these credentials.
    pub fn note_denial(&mut self, name: &ImageName, credentials: &Fingerprint) {
        if let Some(accepted) = self.accepted.get_mut(&name.repository()) {
            accepted.retain(|it| it != credentials);
        }
    }

    /// Takes in that containerd pulls by itself. The records stay, since the cause may pass, and an outage come.
    pub fn note_direct(&mut self, name: &ImageName, direct: Direct) {
        if self.direct.len() >= MAX_DIRECT {
            self.direct.pop_first();
        }
        self.direct.insert(name.repository(), direct);
    }

    /// Takes in that an image is whole on this device.
    pub fn note_arrival(&mut self, image: &Image) {
        self.records.iter_mut().filter(|it| it.image == *image).for_each(|it| it.has_arrived = true);
    }

    /// Gives the layers that a new one may be patched from, the most likely first. They are those that the new image has
    /// dropped from an earlier one of its repository.
    pub fn bases(&self, Record { name, image, .. }: &Record, position: usize) -> Vec<Digest> {
        let size = image.layers[position].blob.size.max(1);
        let of_record = |earlier: &Record| {
            let layers = earlier.image.layers.iter().enumerate();
            let mut dropped: Vec<_> = layers.filter(|(_, it)| image.layer(it.blob.digest).is_none()).collect();
            // Sizes within a factor of two count as the same.
            let factor = |other: u64| size.max(other) / size.min(other).max(1);
            dropped.sort_by_key(|(place, it)| (factor(it.blob.size), place.abs_diff(position)));
            Vec::from_iter(dropped.into_iter().map(|(_, it)| it.blob.digest))
        };
        self.in_repository(name).filter(|it| it.has_arrived).flat_map(of_record).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use holdfast_proto::images::documents::{Descriptor, Layer};

    use super::*;

    /// An image with a layer for each name and size.
    pub fn image(layers: &[(&str, u64)]) -> Image {
        let blob =
            |text: &str, size| Descriptor { media_type: String::new(), digest: Digest::of(text.as_bytes()), size };
        let layer = |&(name, size): &(&str, u64)| Layer { blob: blob(name, size), diff_id: Digest::of(b"") };
        let document = |kind| blob(&format!("{kind} {layers:?}"), 1);
        Image {
            indexes: Vec::new(),
            manifest: document("manifest"),
            config: document("config"),
            layers: layers.iter().map(layer).collect(),
        }
    }

    /// Takes in an image, and its arrival.
    pub fn pull(index: &mut Index, name: &str, layers: &[(&str, u64)]) -> Record {
        let record = index.note_answer(&name.parse().unwrap(), image(layers), false, &Fingerprint::default());
        index.note_arrival(&record.image);
        record
    }

    #[test]
    fn offline_a_tag_means_the_last_version_that_has_arrived() {
        let (mut index, name) = (Index::default(), "till".parse().unwrap());
        let first = pull(&mut index, "till", &[("1", 1)]);
        let second = index.note_answer(&name, image(&[("2", 1)]), false, &Fingerprint::default());
        assert_eq!(index.offline(&name).unwrap().image, first.image);
        index.note_arrival(&second.image);
        assert_eq!(index.offline(&name).unwrap().image, second.image);
        index.note_answer(&name, first.image.clone(), false, &Fingerprint::default());
        assert_eq!(index.offline(&name).unwrap().image, first.image, "the tag was moved back");
        let by_digest = |repository| format!("{repository}@{}", second.image.root().digest).parse().unwrap();
        assert_eq!(
            [index.offline(&by_digest("till")).is_some(), index.offline(&by_digest("other")).is_some()],
            [true, false]
        );
    }

    #[test]
    fn a_base_is_a_dropped_layer_of_the_same_repository_and_of_like_size() {
        let mut index = Index::default();
        pull(&mut index, "till:1", &[("system", 900), ("libraries", 1000), ("code", 50)]);
        pull(&mut index, "other:1", &[("other", 1100)]);
        let new = pull(&mut index, "till:2", &[("system", 900), ("added", 1), ("libraries 2", 1100), ("code 2", 60)]);
        let best = |position| index.bases(&new, position)[0];
        assert_eq!([best(2), best(3)], [Digest::of(b"libraries"), Digest::of(b"code")]);
    }
}
