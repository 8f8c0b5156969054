//! The workloads whose pods Holdfast updates: DaemonSets, StatefulSets and Deployments.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::api::labels::{Labels, is_subdomain};
use crate::{Malformed, malformed};

/// The API version of all three.
pub const API_VERSION: &str = "apps/v1";
/// The label that tells the versions of a Deployment's pods apart.
pub const TEMPLATE_HASH: &str = "pod-template-hash";
/// The same for a DaemonSet or a StatefulSet.
pub const REVISION_HASH: &str = "controller-revision-hash";

/// The kind of a workload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    DaemonSet,
    StatefulSet,
    Deployment,
}

impl Kind {
    /// All kinds.
    pub const ALL: [Self; 3] = [Self::DaemonSet, Self::StatefulSet, Self::Deployment];

    /// Gives the name of its resource.
    pub fn plural(self) -> &'static str {
        match self {
            Self::DaemonSet => "daemonsets",
            Self::StatefulSet => "statefulsets",
            Self::Deployment => "deployments",
        }
    }

    /// Gives the label in which a pod of this kind has its revision.
    pub fn revision_label(self) -> &'static str {
        if self == Self::Deployment { TEMPLATE_HASH } else { REVISION_HASH }
    }
}

/// Names a workload. As text it is `KIND/NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkloadRef {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// The owner that controls a pod.
pub struct Controller<'a> {
    pub api_version: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

impl WorkloadRef {
    /// Gives a pod's workload and its revision, if it has them. A Deployment names its ReplicaSets after itself.
    pub fn of_pod<'a>(namespace: &str, owner: Controller<'_>, labels: &'a Labels) -> Option<(Self, &'a str)> {
        let kind = match (owner.api_version, owner.kind) {
            (API_VERSION, "DaemonSet") => Kind::DaemonSet,
            (API_VERSION, "StatefulSet") => Kind::StatefulSet,
            (API_VERSION, "ReplicaSet") => Kind::Deployment,
            _ => return None,
        };
        let revision = labels.get(kind.revision_label())?;
        let name = match kind {
            Kind::Deployment => owner.name.strip_suffix(revision)?.strip_suffix('-')?,
            _ => owner.name,
        };
        is_subdomain(name).then(|| (Self { kind, namespace: namespace.into(), name: name.into() }, revision.as_str()))
    }
}

impl fmt::Display for WorkloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}/{}/{}", self.kind, self.namespace, self.name)
    }
}

impl FromStr for WorkloadRef {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let parse = || {
            let (kind, rest) = text.split_once('/')?;
            let kind = Kind::ALL.into_iter().find(|it| format!("{it:?}") == kind)?;
            let (namespace, name) = rest.split_once('/')?;
            let is_valid = is_subdomain(namespace) && is_subdomain(name);
            is_valid.then(|| Self { kind, namespace: namespace.into(), name: name.into() })
        };
        parse().ok_or_else(|| malformed!("{text:.100?} names no workload"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_leads_to_its_workload_only_by_the_stock_controllers() {
        let labels = Labels::from([(TEMPLATE_HASH.into(), "5d8".into()), (REVISION_HASH.into(), "7f".into())]);
        for (api_version, kind, name, expected) in [
            ("apps/v1", "ReplicaSet", "till-5d8", Some("Deployment/shop/till")),
            ("apps/v1", "ReplicaSet", "till", None),
            ("apps/v1", "StatefulSet", "db", Some("StatefulSet/shop/db")),
            ("apps/v1", "DaemonSet", "../secrets", None),
            ("apps.kruise.io/v1alpha1", "DaemonSet", "till", None),
        ] {
            let found = WorkloadRef::of_pod("shop", Controller { api_version, kind, name }, &labels).map(|it| it.0);
            assert_eq!(found.as_ref().map(ToString::to_string).as_deref(), expected);
            assert_eq!(expected.map(|text| text.parse().unwrap()), found);
        }
    }
}
