//! Keeps the rules equal to what the cluster's `EdgeNode`s, Nodes and Services say.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::api::labels::{Labels, parse_label};
use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_proto::wire::Failure;
use k8s_openapi::api::core::v1::{Node, Service};
use kube::core::PartialObjectMeta;
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use super::exports::{Export, SITE_LABEL};
use super::known::Known;
use super::rules::{Endpoints, Name, Rules};
use crate::apiserver::{ApiServer, TIMEOUT};
use crate::identity::edge_node::EdgeNode;
use crate::identity::watch::Observer;
use crate::summaries::{self, Summaries};

/// The annotation of a Service that is open to all sites, with the value `all`.
const ENDPOINTS: &str = "holdfast.io/endpoints";
/// The least time between two new rules, so that a fleet that joins causes few.
const PAUSE: Duration = Duration::from_millis(250);
/// The endpoints of a deleted Node can outlast it, and must not be taken for the cloud's meanwhile.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

/// An edge that has joined as a node.
#[derive(PartialEq)]
struct Member {
    site: Name,
    labels: Arc<Labels>,
}

impl Member {
    fn of(edge: &EdgeNode) -> Self {
        let site = edge.spec.site.clone().unwrap_or_else(|| edge.name_any());
        let of_token = edge.spec.node_labels.iter().filter_map(|label| parse_label(label));
        let mut labels: Labels = of_token.map(|(key, value)| (key.into(), value.into())).collect();
        labels.extend(edge.labels().clone());
        labels.insert(SITE_LABEL.into(), site.clone());
        Self { site: site.into(), labels: labels.into() }
    }
}

/// Whose a Node is.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Cloud,
    Edge,
}

/// A Service that says anything to Holdfast.
#[derive(PartialEq)]
struct Marked {
    is_open: bool,
    export: Option<Export>,
}

/// The hub's knowledge of sites. It watches nothing until an edge has joined as a node.
pub struct Sites {
    api: ApiServer,
    pub endpoints: Endpoints,
    members: watch::Sender<Summaries<Member>>,
    known: watch::Sender<Option<Arc<Known>>>,
}

/// The Nodes that are or were edges', each with the time since which it is gone.
#[derive(Default)]
struct EdgeNames(HashMap<Name, Option<Instant>>);

impl EdgeNames {
    fn update(&mut self, nodes: &BTreeMap<String, Owner>, now: Instant) {
        self.0.retain(|name, gone| !nodes.contains_key(&**name) && now < *gone.get_or_insert(now) + REMEMBERED_FOR);
        let present = nodes.iter().filter(|(_, owner)| **owner == Owner::Edge);
        self.0.extend(present.map(|(name, _)| (name.as_str().into(), None)));
    }
}

fn owner(node: &PartialObjectMeta<Node>) -> Option<Owner> {
    Some(if node.labels().get(EDGE_LABEL).is_some_and(|it| it == "true") { Owner::Edge } else { Owner::Cloud })
}

fn marked(service: &Service) -> Option<Marked> {
    let is_open = service.annotations().get(ENDPOINTS).is_some_and(|it| it == "all");
    let export = Export::of(service);
    (is_open || export.is_some()).then_some(Marked { is_open, export })
}

impl Sites {
    /// Sets up the sites, of which nothing is known until [`Sites::run`] has listed them.
    pub fn new(api: ApiServer, endpoints: Endpoints) -> Self {
        Self { api, endpoints, members: watch::Sender::default(), known: watch::Sender::default() }
    }

    /// Gives a receiver of what is known, which is `None` at first.
    pub fn changes(&self) -> watch::Receiver<Option<Arc<Known>>> {
        self.known.subscribe()
    }

    /// Gives what is known, and waits a while for the first lists.
    pub async fn known(&self) -> Result<Arc<Known>, Failure> {
        let mut changes = self.changes();
        let _ = tokio::time::timeout(TIMEOUT, changes.wait_for(Option::is_some)).await;
        changes.borrow().clone().ok_or_else(|| Failure::unavailable("the cloud cannot list Nodes and Services"))
    }

    /// Follows the cluster for ever.
    pub async fn run(&self) {
        let _ = self.members.subscribe().wait_for(|it| it.is_listed && !it.by_key.is_empty()).await;
        let (nodes, services) = (watch::Sender::default(), watch::Sender::default());
        tokio::join!(
            summaries::keep(Api::all(self.api.client()), owner, &nodes),
            summaries::keep(Api::all(self.api.client()), marked, &services),
            self.publish(nodes.subscribe(), services.subscribe()),
        );
    }

    async fn publish(
        &self,
        mut nodes: watch::Receiver<Summaries<Owner>>,
        mut services: watch::Receiver<Summaries<Marked>>,
    ) {
        let _ = nodes.wait_for(|it| it.is_listed).await;
        let _ = services.wait_for(|it| it.is_listed).await;
        let (mut members, mut edge_names) = (self.members.subscribe(), EdgeNames::default());
        loop {
            edge_names.update(&nodes.borrow_and_update().by_key, Instant::now());
            let known =
                self.conclude(&members.borrow_and_update().by_key, &edge_names, &services.borrow_and_update().by_key);
            self.known.send_if_modified(|last| {
                let is_news = last.as_deref() != Some(&known);
                if is_news {
                    *last = Some(known.into());
                }
                is_news
            });
            tokio::time::sleep(PAUSE).await;
            tokio::select! {
                _ = members.changed() => {}
                _ = nodes.changed() => {}
                _ = services.changed() => {}
            }
        }
    }

    /// A device that was revoked keeps its Node, which stays a site of its own.
    fn conclude(
        &self,
        members: &BTreeMap<String, Member>,
        edge_names: &EdgeNames,
        services: &BTreeMap<String, Marked>,
    ) -> Known {
        let mut sites: HashMap<_, _> = edge_names.0.keys().map(|name| (name.clone(), name.clone())).collect();
        sites.extend(members.iter().map(|(name, member)| (name.as_str().into(), member.site.clone())));
        let open = services.iter().filter(|(_, it)| it.is_open).map(|(key, _)| key.clone());
        Known {
            rules: Rules::new(self.endpoints, sites, open.collect()).into(),
            exports: services.iter().filter_map(|(key, it)| Some((key.clone(), it.export.clone()?))).collect(),
            labels: members.iter().map(|(name, member)| (name.clone(), member.labels.clone())).collect(),
        }
    }
}

impl Observer for Sites {
    fn note(&self, name: &str, edge: Option<&EdgeNode>) {
        self.members.send_if_modified(|members| members.set(name, edge.filter(|it| it.is_node()).map(Member::of)));
    }

    fn listed(&self, names: &HashSet<String>) {
        self.members.send_modify(|members| members.end_list(names));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_node_stays_an_edges_for_a_while_unless_the_cloud_takes_its_name() {
        let (mut names, start) = (EdgeNames::default(), Instant::now());
        names.update(&[("a".into(), Owner::Edge), ("b".into(), Owner::Edge)].into(), start);
        names.update(&[("b".into(), Owner::Cloud)].into(), start + 2 * REMEMBERED_FOR);
        assert_eq!(Vec::from_iter(names.0.keys().map(|it| &**it)), ["a"]);
        names.update(&BTreeMap::new(), start + 3 * REMEMBERED_FOR);
        assert!(names.0.is_empty());
    }
}
