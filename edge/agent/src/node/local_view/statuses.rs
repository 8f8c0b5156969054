//! Local status: what the kubelet has last said of each pod, whether or not the cluster has heard it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use holdfast_proto::wire::{Credential, Request};
use serde_json::Value;

use super::pod::Pod;
use super::status::PodStatus;
use crate::api::{RequestInfo, Subresource};
use crate::node::progress::Reported;
use crate::objects::patch::PatchType;
use crate::objects::size::check_values;

/// The kubelet's patch follows its get at once.
const SHOWN_FOR: Duration = Duration::from_secs(10);
/// A kubelet whose status differs from the cluster's tries every 10 s, but on a slow link it has many pods to get
/// through.
const SILENCE: Duration = Duration::from_secs(600);
/// A larger patch is only forwarded. A status of a few hundred containers is within both.
const MAX_PATCH_BYTES: usize = 512 << 10;
const MAX_PATCH_VALUES: usize = 32 << 10;

/// The kubelet's patch of a pod's status.
pub struct Patch {
    pub namespace: String,
    pub name: String,
    request: Request,
}

impl Patch {
    /// Takes a patch of a pod's status that the kubelet means to be stored. `None` for any other request.
    pub fn recognize(request: &Request, info: &RequestInfo) -> Option<Self> {
        let Subresource { namespace, name, subresource: "status" } = info.subresource_of("pods")? else { return None };
        let is_kubelets = request.credential == Some(Credential::KUBELET);
        let is_small =
            || request.body.len() <= MAX_PATCH_BYTES && check_values(&request.body, MAX_PATCH_VALUES).is_ok();
        let counts = is_kubelets && request.method == "PATCH" && !info.is_dry_run && is_small();
        counts.then(|| Self { namespace: namespace.into(), name: name.into(), request: request.clone() })
    }
}

/// Where the kubelet's gets are answered.
#[derive(Clone, Copy, PartialEq)]
pub enum Gets {
    Stored,
    Forwarded,
}

/// The local status of this node's pods.
#[derive(Default)]
pub struct Statuses {
    /// By the pod's UID.
    said: BTreeMap<String, PodStatus>,
    /// What the kubelet's last get gave. Its patch is the difference from that, whatever the replica has by then.
    shown: Option<(Pod, Instant)>,
    /// By UID. Since then the link has been up, the cluster has disagreed, and the kubelet has not patched that pod.
    silent_since: BTreeMap<String, Instant>,
    has_changed: bool,
}

impl Statuses {
    /// Starts from what was saved.
    pub fn new(said: BTreeMap<String, PodStatus>) -> Self {
        Self { said, ..Self::default() }
    }

    /// Gives all that the kubelet has said, if that has changed since the last call.
    pub fn take_changed(&mut self) -> Option<BTreeMap<String, PodStatus>> {
        std::mem::take(&mut self.has_changed).then(|| self.said.clone())
    }

    /// Notes that what was last taken could not be written.
    pub fn note_unsaved(&mut self) {
        self.has_changed = true;
    }

    /// Gives what the kubelet has last said of a pod: through this edge, or else as the cluster's object shows.
    pub fn of(&self, pod: &Pod) -> PodStatus {
        self.said.get(&pod.uid).cloned().unwrap_or_else(|| pod.reported_status())
    }

    /// Gives the progress of each pod that has any.
    pub fn reported(&self) -> Reported {
        let said = self.said.iter().filter(|(_, status)| !status.progress.is_empty());
        said.map(|(uid, status)| (uid.clone(), status.progress.clone())).collect()
    }

    /// Notes what the kubelet's last get of a pod gave.
    pub fn note_shown(&mut self, pod: Pod, now: Instant) {
        self.shown = Some((pod, now));
    }

    /// Takes in a patch. `stored` are this node's pods. After an error, which names the cause, all is as it was.
    pub fn apply(&mut self, patch: &Patch, stored: &[Pod], gets: Gets, now: Instant) -> Result<(), String> {
        let is_it = |pod: &Pod| pod.is_called(&patch.namespace, &patch.name);
        let shown = self.shown.take().filter(|(pod, at)| is_it(pod) && now < *at + SHOWN_FOR).map(|(pod, _)| pod);
        let mut base =
            shown.or_else(|| stored.iter().find(|pod| is_it(pod)).cloned()).ok_or("the pod is not stored")?;
        if gets == Gets::Forwarded {
            // The cluster has had its earlier patches, and the replica has not.
            base.status = self.of(&base);
        }
        let Some(kind @ (PatchType::Strategic | PatchType::Merge)) = PatchType::of(&patch.request.content_type) else {
            return Err("it is no merge patch".into());
        };
        let body: serde_json::Map<String, Value> =
            serde_json::from_slice(&patch.request.body).map_err(|_| "it is no JSON object")?;
        if body.get("metadata").and_then(|metadata| metadata.get("uid")).is_some_and(|uid| *uid != *base.uid) {
            return Err("it is for another pod of that name".into());
        }
        let status = body.get("status").map_or(Ok(base.status.clone()), |status| base.status.patched(status, kind))?;
        self.silent_since.remove(&base.uid);
        self.has_changed |= self.said.insert(base.uid.clone(), status.clone()) != Some(status);
        Ok(())
    }

    /// Forgets the pods that are gone. `is_current` says whether `pods` follow the cluster. If the kubelet then leaves
    /// their status as it is, it agrees with that, and what it said through this edge is out of date.
    pub fn review(&mut self, pods: &[Pod], is_current: bool, now: Instant) {
        let (count, silent_since) = (self.said.len(), std::mem::take(&mut self.silent_since));
        self.said.retain(|uid, said| {
            let Some(pod) = pods.iter().find(|pod| pod.uid == *uid) else { return false };
            if is_current && pod.reported_status() != *said {
                let since = silent_since.get(uid).copied().unwrap_or(now);
                if now >= since + SILENCE {
                    return false;
                }
                self.silent_since.insert(uid.clone(), since);
            }
            true
        });
        self.has_changed |= self.said.len() < count;
    }

    /// Whether a review, or another try at the disk, is due from time to time.
    pub fn is_waiting(&self) -> bool {
        self.has_changed || !self.silent_since.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(ready: Value) -> Pod {
        let conditions = json!([{ "type": "ContainersReady", "status": "True" }, ready]);
        let metadata = json!({ "namespace": "shop", "name": "db", "uid": "1" });
        Pod::parse(json!({ "metadata": metadata, "status": { "conditions": conditions } }).to_string().as_bytes())
            .unwrap()
    }

    fn ready() -> Pod {
        pod(json!({ "type": "Ready", "status": "True" }))
    }

    fn unready() -> Pod {
        pod(json!({ "type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady" }))
    }

    fn patch(status: Value) -> Patch {
        let request = Request {
            credential: Some(Credential::KUBELET),
            method: "PATCH".into(),
            target: "/api/v1/namespaces/shop/pods/db/status".into(),
            content_type: "application/strategic-merge-patch+json".into(),
            body: json!({ "metadata": { "uid": "1" }, "status": status }).to_string().into(),
            ..Request::default()
        };
        Patch::recognize(&request, &RequestInfo::parse(&http::Method::PATCH, &request.target, "")).unwrap()
    }

    #[test]
    fn without_a_patch_the_clusters_status_counts_but_not_the_node_controllers_mark() {
        let marked = pod(json!({ "type": "Ready", "status": "False" }));
        assert_eq!([ready(), marked, unready()].map(|pod| Statuses::default().of(&pod).is_ready), [true, true, false]);
    }

    #[test]
    fn a_patch_applies_to_what_the_kubelet_was_shown() {
        let (mut statuses, now, other) = (Statuses::default(), Instant::now(), patch(json!({ "phase": "Running" })));
        statuses.note_shown(ready(), now);
        statuses.apply(&other, &[unready()], Gets::Stored, now).unwrap();
        assert!(statuses.of(&unready()).is_ready);

        statuses.note_shown(ready(), now);
        statuses.apply(&other, &[unready()], Gets::Stored, now + SHOWN_FOR).unwrap();
        assert!(!statuses.of(&ready()).is_ready);
    }

    #[test]
    fn the_kubelets_word_stands_until_it_has_been_silent_for_long_with_the_link_up() {
        let (mut statuses, mut now) = (Statuses::default(), Instant::now());
        let says_ready = patch(json!({ "conditions": [{ "type": "Ready", "status": "True" }] }));
        for (is_current, patches, is_ready) in [
            (true, true, true),
            (false, false, true),
            (false, false, true),
            (true, false, true),
            (true, true, true),
            (true, false, false),
        ] {
            now += SILENCE;
            if patches {
                statuses.apply(&says_ready, &[unready()], Gets::Stored, now).unwrap();
            }
            statuses.review(&[unready()], is_current, now);
            assert_eq!(statuses.of(&unready()).is_ready, is_ready);
        }
        assert!(statuses.take_changed().is_some() && !statuses.is_waiting());
    }

    #[test]
    fn a_pod_that_is_gone_leaves_what_is_saved() {
        let status = PodStatus { addresses: vec!["10.0.0.1".parse().unwrap()], ..PodStatus::default() };
        let mut statuses = Statuses::new([("1".into(), status)].into());
        assert_eq!(statuses.of(&unready()).addresses[0].to_string(), "10.0.0.1");
        assert_eq!(statuses.take_changed(), None);
        statuses.review(&[], false, Instant::now());
        assert_eq!(statuses.take_changed(), Some(BTreeMap::new()));
    }
}
