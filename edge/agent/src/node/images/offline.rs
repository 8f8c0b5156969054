//! What the mirror could give a pod while the link is down.

use holdfast_proto::images::Digest;
use holdfast_replica::Replica;

use super::store::Store;
use super::uses;
use crate::node::kinds::pod::Pod;

/// How much the store has of a pod's image.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Holding {
    Nothing,
    /// What its name means. That is enough while containerd has the image with this id.
    Documents(Digest),
    Whole,
}

/// Says what a pod would get. It waits for the disk.
pub fn holding(store: &Store, replica: &Replica, pod: &Pod, image: &str) -> Holding {
    let Ok(name) = image.parse() else { return Holding::Nothing };
    let Some(record) = store.index.lock().offline(&name).filter(|it| it.has_arrived).cloned() else {
        return Holding::Nothing;
    };
    let credentials: Vec<_> =
        uses::authorizations(replica, pod, image).iter().map(|it| store.fingerprint(it)).collect();
    let is_accepted = {
        let index = store.index.lock();
        // The kubelet can have credentials of its own, which the agent does not know.
        let has_any = pod.spec.image_pull_secrets.is_empty()
            && index.accepted.get(&name.repository()).is_some_and(|all| !all.is_empty());
        has_any || credentials.iter().any(|it| index.accepts(&name, it))
    };
    let blobs = store.blobs.list();
    let has = |digest| blobs.iter().any(|blob| blob.is_whole(digest));
    if !is_accepted || !record.image.documents().all(|it| has(it.digest)) {
        Holding::Nothing
    } else if record.image.layers.iter().all(|it| has(it.blob.digest)) {
        Holding::Whole
    } else {
        Holding::Documents(record.image.config.digest)
    }
}
