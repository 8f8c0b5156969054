//! A cluster's slices and sites with their history, and what each node is to be shown of them, worked out from scratch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use fastrand::Rng;
use holdfast_cloud::informers::cache::{Event, Listing, Target};
use holdfast_cloud::sites::rules::{Endpoints, Rules};
use holdfast_proto::Version;
use holdfast_proto::api::endpoint_slice::{self, OTHER_SITES, SERVICE_NAME, items, text};
use holdfast_proto::api::object::Object;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::Kinds;
use serde_json::{Value, json};

pub const EDGES: [&str; 4] = ["a", "b", "c", "d"];
const SERVICES: [&str; 2] = ["db", "web"];

/// By name.
pub type Slices = BTreeMap<String, Value>;
/// The endpoints of each slice, by its name.
pub type Shown = BTreeMap<String, Vec<Value>>;

#[derive(Clone, Default)]
pub struct Layout {
    sites: BTreeMap<&'static str, &'static str>,
    open: BTreeSet<String>,
}

pub struct Model {
    /// At each version.
    pub slices: Vec<Arc<Slices>>,
    /// All that there have been.
    pub layouts: Vec<Layout>,
}

fn kinds() -> Kinds {
    Kinds { namespaced: true, ..Kinds::default() }
}

fn stored(slice: &Value) -> Object {
    Object::parse(&endpoint_slice::all().resource, kinds().digest(), format!("{{}}\n{slice}").into()).unwrap()
}

pub fn endpoints_of(slices: &Slices) -> Shown {
    slices.iter().map(|(name, slice)| (name.clone(), items(&slice["endpoints"]).cloned().collect())).collect()
}

impl Layout {
    pub fn rules(&self) -> Arc<Rules> {
        let sites = self.sites.iter().map(|(&node, &site)| (node.into(), site.into())).collect();
        Rules::new(Endpoints::Site, sites, self.open.iter().map(|name| format!("default/{name}")).collect()).into()
    }

    fn is_foreign(&self, endpoint: &Value, node: &str) -> bool {
        self.sites.get(&*text(&endpoint["nodeName"])).is_some_and(|site| *site != self.sites[node])
    }

    pub fn shown(&self, slices: &Slices, node: &str) -> Shown {
        let service = |slice: &Value| text(&slice["metadata"]["labels"][SERVICE_NAME]);
        let foreign = slices.values().filter(|it| items(&it["endpoints"]).any(|it| self.is_foreign(it, node)));
        let filtered: BTreeSet<_> = foreign.map(service).filter(|name| !self.open.contains(name)).collect();
        let mut shown = endpoints_of(slices);
        shown.retain(|name, endpoints| {
            let is_filtered = filtered.contains(&service(&slices[name]));
            endpoints.retain(|it| !is_filtered || !self.is_foreign(it, node));
            !is_filtered || !endpoints.is_empty()
        });
        shown.extend(filtered.iter().map(|name| (format!("{name}.other-sites"), Vec::new())));
        shown
    }
}

impl Model {
    pub fn new() -> Self {
        let layout = Layout { sites: EDGES.map(|name| (name, name)).into(), ..Layout::default() };
        Self { slices: vec![Arc::default(); 2], layouts: vec![layout] }
    }

    pub fn version(&self) -> Version {
        self.slices.len() as Version - 1
    }

    pub fn now(&self) -> &Arc<Slices> {
        self.slices.last().unwrap()
    }

    pub fn layout(&self) -> &Layout {
        self.layouts.last().unwrap()
    }

    /// Something else than a slice is written.
    pub fn pass_time(&mut self) {
        self.slices.push(self.now().clone());
    }

    pub fn change_layout(&mut self, random: &mut Rng) {
        let mut layout = self.layout().clone();
        let service = random.choice(SERVICES).unwrap();
        if random.u8(..4) > 0 {
            layout.sites.insert(random.choice(EDGES).unwrap(), random.choice(EDGES).unwrap());
        } else if !layout.open.remove(service) {
            layout.open.insert(service.into());
        }
        self.layouts.push(layout);
        self.pass_time();
    }

    /// Writes or deletes a slice, with the metadata that the controller changes each time.
    pub fn write(&mut self, name: &str, service: &str, endpoints: Option<Vec<Value>>) {
        let (mut slices, version) = ((**self.now()).clone(), self.version() + 1);
        let uid = slices.remove(name).map_or(version.to_string().into(), |old| old["metadata"]["uid"].clone());
        let labels = json!({ SERVICE_NAME: service, "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io" });
        let metadata = json!({
            "namespace": "default", "name": name, "uid": uid, "labels": labels,
            "resourceVersion": version.to_string(), "generation": version, "managedFields": [{ "time": version }],
            "annotations": { "endpoints.kubernetes.io/last-change-trigger-time": version.to_string() },
        });
        let slice = |endpoints| json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": endpoints });
        slices.extend(endpoints.map(|endpoints| (name.into(), slice(endpoints))));
        self.slices.push(slices.into());
    }

    pub fn change_slice(&mut self, random: &mut Rng) {
        let number = random.usize(..5);
        let name = format!("slice-{number}");
        let mut endpoints = endpoints_of(self.now()).remove(&name).unwrap_or_default();
        let node = random.choice(["a", "b", "c", "d", "cloud"]).unwrap();
        endpoints.retain(|it| it["nodeName"] != node && random.u8(..5) > 0);
        endpoints.extend(random.bool().then(|| endpoint(node, random.bool())));
        let service = SERVICES[(number + usize::from(random.u8(..20) == 0)) % 2];
        self.write(&name, service, Some(endpoints).filter(|_| random.u8(..8) > 0));
    }

    pub fn event(&self, version: Version) -> Option<Event> {
        let (before, after) = (&self.slices[version as usize - 1], &self.slices[version as usize]);
        let put = after.iter().find(|&(name, slice)| before.get(name) != Some(slice));
        let gone = before.keys().find(|name| !after.contains_key(*name));
        let deletion = gone.map(|name| Event::Delete { key: format!("default/{name}"), version });
        put.map(|(_, slice)| Event::Put(stored(slice))).or(deletion)
    }

    pub fn listing(&self) -> Listing {
        Listing { kinds: kinds(), version: self.version(), objects: self.now().values().map(stored).collect() }
    }

    /// What a consistent read sees now.
    pub fn target(&self) -> Target {
        let mut identities = Digest::default();
        for it in self.listing().objects {
            identities.add_identity(&it.key, &it.header.metadata.uid, it.version);
        }
        Target { scope: endpoint_slice::all(), version: self.version(), identities }
    }

    /// Whether a node could have been shown this at one of these versions, by any sites that there have been.
    pub fn has_shown(&self, node: &str, slices: &Slices, versions: RangeInclusive<Version>) -> bool {
        let is_placeholder = |(name, slice): (&String, &Value)| {
            name.ends_with(".other-sites") == slice["metadata"]["annotations"][OTHER_SITES].is_string()
        };
        let (shown, moments) =
            (endpoints_of(slices), &self.slices[*versions.start() as usize..=*versions.end() as usize]);
        let was_then = |then: &Arc<Slices>| self.layouts.iter().rev().any(|it| it.shown(then, node) == shown);
        slices.iter().all(is_placeholder) && moments.iter().rev().any(was_then)
    }
}

pub fn endpoint(node: &str, is_ready: bool) -> Value {
    json!({ "addresses": [node], "nodeName": node, "conditions": { "ready": is_ready } })
}
