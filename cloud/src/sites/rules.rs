//! Which site each node is in, and which Services are open to all sites.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use holdfast_proto::wire;

/// The name of a site, or of a node.
pub type Name = Arc<str>;

/// Which endpoints of a Service a node gets, unless the Service says otherwise.
#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Endpoints {
    /// None of other sites
    #[default]
    Site,
    /// All, for sites with a network between them
    All,
}

/// The sites as of one moment.
#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    endpoints: Endpoints,
    /// By node. Any other node is outside all sites.
    sites: HashMap<Name, Name>,
    /// By site, in order.
    nodes: HashMap<Name, Vec<Name>>,
    /// As `NAMESPACE/NAME`.
    open_services: BTreeSet<String>,
}

impl Rules {
    /// Makes the rules from each node with its site.
    pub fn new(endpoints: Endpoints, sites: HashMap<Name, Name>, open_services: BTreeSet<String>) -> Self {
        let mut nodes = HashMap::<Name, Vec<Name>>::new();
        for (node, site) in &sites {
            nodes.entry(site.clone()).or_default().push(node.clone());
        }
        nodes.values_mut().for_each(|nodes| nodes.sort());
        Self { endpoints, sites, nodes, open_services }
    }

    /// Gives a node's site. `None` for a node of the cloud.
    pub fn site_of(&self, node: &str) -> Option<&Name> {
        self.sites.get(node)
    }

    /// Gives the site whose endpoints an edge is shown. One that has only just joined may be in none yet.
    pub fn site_shown_to<'a>(&'a self, edge: &'a str) -> &'a str {
        self.site_of(edge).map_or(edge, |site| site)
    }

    /// Gives the edges that are shown a site's endpoints.
    pub fn shown_by<'a>(&'a self, site: &'a str) -> impl Iterator<Item = &'a str> {
        let newcomer = self.site_of(site).is_none().then_some(site);
        self.nodes.get(site).into_iter().flatten().map(|node| &**node).chain(newcomer)
    }

    /// Whether each site gets all endpoints of the Service with this key.
    pub fn is_open(&self, service: &str) -> bool {
        self.endpoints == Endpoints::All || self.open_services.contains(service)
    }

    /// Gives what a node is told of its site.
    pub fn told_to(&self, edge: &str) -> wire::Site {
        let name = self.site_shown_to(edge);
        wire::Site {
            name: name.into(),
            nodes: self.nodes.get(name).into_iter().flatten().map(ToString::to_string).collect(),
            keeps_traffic: self.endpoints == Endpoints::Site,
            open_services: self.open_services.iter().cloned().collect(),
            has_neighbours: self.nodes.keys().any(|site| **site != *name),
            exports: Vec::new(),
        }
    }
}
