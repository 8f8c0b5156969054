//! The part of a pod's status that its endpoints and `holdfast-edge status` go by, and how a patch changes it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::node::progress::Progress;
use crate::objects::patch::PatchType;

/// The part of a pod's status that the edge goes by. This is a file format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub is_ready: bool,
    pub has_ended: bool,
    /// One of each family at most. The first is the `podIP`.
    pub addresses: Vec<IpAddr>,
    /// Empty in the file of an older release.
    #[serde(default)]
    pub progress: Progress,
}

/// What a patch does to a list. A merge patch replaces it, and a strategic one merges it by a key.
struct ListPatch<'a> {
    starts_empty: bool,
    items: &'a [Value],
}

impl<'a> ListPatch<'a> {
    fn of(status: &'a Value, name: &str, kind: PatchType) -> Result<Self, String> {
        match status.get(name) {
            None => Ok(Self { starts_empty: false, items: &[] }),
            Some(Value::Null) => Ok(Self { starts_empty: true, items: &[] }),
            Some(Value::Array(items)) if items.iter().all(Value::is_object) => {
                let starts_empty = kind == PatchType::Merge || items.iter().any(|item| item["$patch"] == "replace");
                Ok(Self { starts_empty, items })
            }
            Some(_) => Err(format!("status.{name} is no list of objects")),
        }
    }
}

/// `Some("")` if the patch removes it.
fn text<'a>(object: &'a Value, name: &str) -> Result<Option<&'a str>, String> {
    match object.get(name) {
        None => Ok(None),
        Some(Value::Null) => Ok(Some("")),
        Some(value) => value.as_str().map(Some).ok_or_else(|| format!("{name} is no string")),
    }
}

fn address(text: &str) -> Result<IpAddr, String> {
    text.parse().map_err(|_| format!("{text:.60?} is no IP address"))
}

impl PodStatus {
    /// Reads a pod's whole status. One that is malformed counts as empty.
    pub fn of(status: &Value) -> Self {
        Self::default().patched(status, PatchType::Merge).unwrap_or_default()
    }

    /// Gives the status after a merge patch or a strategic one. `status` is that member of the patch. An error says
    /// what is wrong with it.
    pub fn patched(&self, status: &Value, kind: PatchType) -> Result<Self, String> {
        let starts_empty = match status {
            Value::Null => true,
            Value::Object(members) => members.contains_key("$patch"),
            _ => return Err("status is no object".into()),
        };
        let base = if starts_empty { &Self::default() } else { self };
        Ok(Self {
            is_ready: base.patched_readiness(status, kind)?,
            has_ended: text(status, "phase")?.map_or(base.has_ended, |phase| ["Succeeded", "Failed"].contains(&phase)),
            addresses: base.patched_addresses(status, kind)?,
            progress: base.progress.patched(status),
        })
    }

    fn patched_readiness(&self, status: &Value, kind: PatchType) -> Result<bool, String> {
        let ListPatch { starts_empty, items } = ListPatch::of(status, "conditions", kind)?;
        let mut is_ready = self.is_ready && !starts_empty;
        for condition in items.iter().filter(|condition| condition["type"] == "Ready") {
            let stated = text(condition, "status")?.map(|status| status == "True");
            is_ready = condition["$patch"] != "delete" && stated.unwrap_or(is_ready);
        }
        Ok(is_ready)
    }

    fn patched_addresses(&self, status: &Value, kind: PatchType) -> Result<Vec<IpAddr>, String> {
        let ListPatch { starts_empty, items } = ListPatch::of(status, "podIPs", kind)?;
        let mut addresses = if starts_empty { Vec::new() } else { self.addresses.clone() };
        for item in items {
            let Some(named) = text(item, "ip")?.map(address).transpose()? else { continue };
            if item["$patch"] == "delete" {
                addresses.retain(|&it| it != named);
            } else if let Some(old) = addresses.iter_mut().find(|it| it.is_ipv4() == named.is_ipv4()) {
                *old = named;
            } else {
                addresses.push(named);
            }
        }
        let first = match text(status, "podIP")? {
            None => self.addresses.first().copied(),
            Some("") => None,
            Some(text) => Some(address(text)?),
        };
        // As at the apiserver, `podIP` wins over a list that lacks it.
        if let Some(first) = first {
            match addresses.iter().position(|&it| it == first) {
                Some(place) => addresses.swap(0, place),
                None => addresses = vec![first],
            }
        }
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let word = "Ready|True|Failed|delete|replace|10\\.0\\.0\\.[12]|fd00::[12]|\\PC{0,2}";
        let name = "phase|conditions|type|status|podIP|podIPs|ip|\\$patch";
        prop_oneof![Just(Value::Null), Just(json!(1)), word.prop_map(Value::from)].prop_recursive(
            3,
            24,
            4,
            move |inner| {
                let members = prop::collection::vec((name, inner.clone()), 0..4);
                prop_oneof![
                    prop::collection::vec(inner, 0..4).prop_map(Value::from),
                    members.prop_map(Value::from_iter)
                ]
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn any_patch_is_refused_or_leaves_one_address_of_a_family_and_changes_nothing_a_second_time(patch in any_json()) {
            let addresses = vec!["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
            let base = PodStatus { is_ready: true, has_ended: false, addresses, progress: Progress::default() };
            if let Ok(once) = base.patched(&patch, PatchType::Strategic) {
                let of_ipv4 = once.addresses.iter().filter(|it| it.is_ipv4()).count();
                prop_assert!(of_ipv4 <= 1 && once.addresses.len() - of_ipv4 <= 1);
                prop_assert_eq!(once.patched(&patch, PatchType::Strategic), Ok(once));
            }
        }
    }
}
