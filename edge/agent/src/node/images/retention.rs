//! Which images the store keeps, and which layers give way first. It has no disk.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::images::{Digest, ImageName};

use super::index::{Index, Record};

/// Of images that no pod names, the newest so many stay while there is room.
const MAX_SPARE: usize = 64;

/// Why an image is kept. The layers of the first give way first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// The last of a repository that no pod uses now, or the last download that was given up. A workload may come back.
    Spare,
    /// The version before those that pods name.
    Last,
    /// A pod names it, or its update does.
    Named,
}

/// Gives the worth of each record. `None` for one that is not kept.
fn worths(index: &Index, named: &BTreeSet<ImageName>) -> Vec<Option<Worth>> {
    let is_named = |record: &Record| {
        let by_name = |name: &ImageName| [index.newest(name), index.offline(name)].contains(&Some(record));
        let is_newest_sandbox = record.is_sandbox && index.in_repository(&record.name).next() == Some(record);
        (is_newest_sandbox || named.contains(&record.name)) && by_name(&record.name)
    };
    let worth = |record: &Record| {
        let others = || index.in_repository(&record.name);
        if is_named(record) {
            return Some(Worth::Named);
        }
        if !record.has_arrived {
            return (others().next() == Some(record)).then_some(Worth::Spare);
        }
        let is_last = others().find(|it| it.has_arrived && !is_named(it)) == Some(record);
        is_last.then(|| if others().any(is_named) { Worth::Last } else { Worth::Spare })
    };
    let mut worths: Vec<_> = index.records.iter().map(worth).collect();
    worths.iter_mut().rev().filter(|it| **it == Some(Worth::Spare)).skip(MAX_SPARE).for_each(|it| *it = None);
    worths
}

/// Drops the records that are not kept, and the credentials of repositories without any.
pub fn prune(index: &mut Index, named: &BTreeSet<ImageName>) {
    let mut worths = worths(index, named).into_iter();
    index.records.retain(|_| worths.next().flatten().is_some());
    let repositories: BTreeSet<_> = index.records.iter().map(|it| it.name.repository()).collect();
    index.accepted.retain(|repository, _| repositories.contains(repository));
}

/// Gives the layers of all records, in the order in which they give way. Documents stay, since they are small, and a
/// pod with the pull policy `Always` needs no more while containerd has its image.
pub fn order_of_eviction(index: &Index, named: &BTreeSet<ImageName>) -> Vec<Digest> {
    let mut ranks = BTreeMap::new();
    for (rank, record) in worths(index, named).into_iter().zip(0_usize..).zip(&index.records) {
        for layer in &record.image.layers {
            ranks.entry(layer.blob.digest).and_modify(|it| *it = rank.max(*it)).or_insert(rank);
        }
    }
    let mut layers: Vec<_> = ranks.keys().copied().collect();
    layers.sort_by_key(|digest| ranks[digest]);
    layers
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::images::index::tests::pull;

    #[test]
    fn the_current_next_and_last_versions_stay_and_the_last_gives_way_first() {
        let mut index = Index::default();
        for name in ["gone:1", "gone:2", "till:1", "till:2", "till:3", "till:4"] {
            pull(&mut index, name, &[(name, 1), ("shared", 1)]);
        }
        let named = ["till:3", "till:4"].map(|it| it.parse().unwrap()).into();
        prune(&mut index, &named);
        let kept = ["gone:2", "till:2", "till:3"];
        assert_eq!(index.records.len(), kept.len() + 1);
        assert_eq!(order_of_eviction(&index, &named)[..3], kept.map(|it| Digest::of(it.as_bytes())));
    }
}
