//! What `holdfast-edge status` says of the site.

use std::collections::BTreeSet;

use holdfast_proto::api::endpoint_slice::{self, OTHER_SITES, SERVICE_NAME};
use holdfast_proto::api::object::key;
use holdfast_proto::wire::Verb;
use holdfast_replica::Replica;
use holdfast_replica::auth::Caller;
use holdfast_replica::reading::read::Read;
use serde::de::IgnoredAny;

use super::exports::Failures;
use super::saved::{Export, Site};
use crate::node::stored;
use crate::objects::Metadata;
use crate::status;

#[derive(serde::Deserialize)]
struct Slice {
    metadata: Metadata,
    endpoints: Option<Vec<IgnoredAny>>,
}

/// Describes the site. `None` with a hub that has no sites.
pub async fn of(site: &Site, failures: &Failures, replica: &Replica) -> Option<status::Site> {
    if site.name.is_empty() {
        return None;
    }
    let (reading, has_neighbours) = (replica.clone(), site.has_neighbours);
    let elsewhere = replica.read(move || has_neighbours.then(|| only_in_other_sites(&reading))?).await;
    let failures = failures.lock();
    let export = |(service, Export { problem, .. }): (&String, &Export)| status::Export {
        service: service.clone(),
        problem: Some(problem.clone()).filter(|it| !it.is_empty()),
        last_failure: failures.get(service).cloned(),
    };
    Some(status::Site {
        exports: site.exports.iter().map(export).collect(),
        name: site.name.clone(),
        nodes: site.nodes.iter().cloned().collect(),
        services_in_other_sites: elsewhere.unwrap_or_default(),
    })
}

/// Gives the keys of the Services that have endpoints, but none for this node. It waits for the disk.
fn only_in_other_sites(replica: &Replica) -> Option<Vec<String>> {
    let slices =
        Read::stored(Caller::Edge, Verb::List, endpoint_slice::all().into(), &replica.catalog(), &replica.reader)?;
    let (mut elsewhere, mut here) = (BTreeSet::new(), BTreeSet::new());
    let note = |json: &[u8]| {
        let Slice { metadata, endpoints } = serde_json::from_slice(json)?;
        let service = metadata.labels.get(SERVICE_NAME).map(|name| key(&metadata.namespace, name));
        if endpoints.is_some_and(|it| !it.is_empty()) {
            here.extend(service);
        } else if metadata.annotations.contains_key(OTHER_SITES) {
            elsewhere.extend(service);
        }
        Ok(())
    };
    stored::each(&slices, note).ok()?;
    Some(elsewhere.difference(&here).cloned().collect())
}
