//! Keeps track of what each site is shown of the EndpointSlices, as they and the rules change.
//!
//! A site gets a Service's slices as they are, unless the Service has an endpoint in another site. It then gets only the
//! slices with an endpoint of its own or of the cloud, filtered to those, and a placeholder.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use holdfast_proto::api::endpoint_slice::{self, SERVICE_NAME};
use holdfast_proto::api::json;
use holdfast_proto::api::object::{self, Object};
use imbl::OrdMap;

use super::rules::{Name, Rules};
use super::slice;
pub use super::slice::Split;

/// By key, where the sites are shown something else than the cluster has.
pub type Splits = OrdMap<Arc<str>, Arc<Split>>;

/// The sites in which a Service has endpoints.
#[derive(Clone, Default, PartialEq)]
enum Spread {
    /// Or it is open to all.
    #[default]
    Nowhere,
    One(Name),
    Many,
}

struct Slice {
    object: Arc<Object>,
    address_type: String,
    /// One of each for each endpoint.
    nodes: Vec<Option<String>>,
    sites: Vec<Option<Name>>,
    /// Its split has yet to follow a change.
    is_due: bool,
}

impl Slice {
    fn place(&mut self, rules: &Rules) {
        let sites: Vec<_> = self.nodes.iter().map(|node| rules.site_of(node.as_ref()?).cloned()).collect();
        self.is_due |= sites != self.sites;
        self.sites = sites;
    }
}

#[derive(Default)]
struct Service {
    /// By key.
    slices: BTreeMap<String, Slice>,
    spread: Spread,
}

/// The controller's slices by their Service, and the splits that follow from them.
pub struct Splitter {
    rules: Arc<Rules>,
    kinds: u64,
    /// By key.
    services: HashMap<String, Service>,
    splits: Splits,
    /// The keys whose split may have changed since they were last taken.
    touched: Vec<String>,
}

/// Gives the key of a slice's Service. `None` unless Kubernetes' own controller makes the slice.
fn service_of(slice: &Object) -> Option<String> {
    let metadata = Some(&slice.header.metadata).filter(|it| endpoint_slice::is_managed(it))?;
    Some(object::key(&metadata.namespace, metadata.labels.get(SERVICE_NAME)?))
}

impl Splitter {
    /// Splits all slices. `kinds` is the digest of their kinds.
    pub fn new<'a>(rules: Arc<Rules>, kinds: u64, slices: impl Iterator<Item = &'a Arc<Object>>) -> Self {
        let (services, splits, touched) = Default::default();
        let mut splitter = Self { rules: rules.clone(), kinds, services, splits, touched };
        slices.for_each(|slice| _ = splitter.add(slice));
        splitter.set_rules(rules);
        splitter.touched = Vec::new();
        splitter
    }

    /// Gives the splits as they are now, and the keys under which they may have changed.
    pub fn take_changes(&mut self) -> (Splits, Vec<String>) {
        (self.splits.clone(), std::mem::take(&mut self.touched))
    }

    /// Takes in the change of one slice. A creation has no `old`, and a deletion no `new`.
    pub fn update(&mut self, old: Option<&Arc<Object>>, new: Option<&Arc<Object>>) {
        let left = old.and_then(|old| {
            let service = service_of(old)?;
            self.services.get_mut(&service)?.slices.remove(&old.key);
            Some(service)
        });
        let entered = new.and_then(|new| self.add(new));
        if let Some((old, service)) = old.zip(left).filter(|(_, service)| Some(service) != entered.as_ref()) {
            self.set(&old.key, None);
            self.refresh(&service);
        }
        if let Some(service) = entered {
            self.refresh(&service);
        }
    }

    /// Takes in new rules.
    pub fn set_rules(&mut self, rules: Arc<Rules>) {
        self.rules = rules;
        let mut due = Vec::new();
        for (key, service) in &mut self.services {
            service.slices.values_mut().for_each(|slice| slice.place(&self.rules));
            if service.slices.values().any(|it| it.is_due) || service.spread_by(key, &self.rules) != service.spread {
                due.push(key.clone());
            }
        }
        due.iter().for_each(|service| self.refresh(service));
    }

    fn add(&mut self, object: &Arc<Object>) -> Option<String> {
        let service = service_of(object)?;
        let address_type = json::scalar(object.json(), "addressType").unwrap_or_default();
        let nodes = slice::nodes(object);
        let mut slice = Slice { object: object.clone(), address_type, nodes, sites: Vec::new(), is_due: true };
        slice.place(&self.rules);
        self.services.entry(service.clone()).or_default().slices.insert(object.key.clone(), slice);
        Some(service)
    }

    /// Makes the splits of a Service again, as far as they are due.
    fn refresh(&mut self, key: &str) {
        let Some(mut service) = self.services.remove(key) else { return };
        let spread = service.spread_by(key, &self.rules);
        let are_all_due = std::mem::replace(&mut service.spread, spread.clone()) != spread;
        for (key, slice) in &mut service.slices {
            if std::mem::take(&mut slice.is_due) || are_all_due {
                let split = self.split(slice, &spread);
                self.set(key, split);
            }
        }
        self.set(&slice::placeholder_name(key), service.placeholder(self.kinds));
        if !service.slices.is_empty() {
            self.services.insert(key.into(), service);
        }
    }

    fn split(&self, Slice { object, sites, .. }: &Slice, spread: &Spread) -> Option<Split> {
        let filter = || slice::filter(object, sites, self.kinds, self.splits.get(&*object.key).map(|it| &**it));
        match spread {
            Spread::Nowhere => None,
            Spread::One(site) => Some(Split { by_site: [(site.clone(), Some(object.clone()))].into(), ..filter() }),
            Spread::Many => Some(filter()),
        }
    }

    fn set(&mut self, key: &str, split: Option<Split>) {
        let has_split = split.is_some();
        let before = match split {
            Some(split) => self.splits.insert(key.into(), split.into()),
            None => self.splits.remove(key),
        };
        if has_split || before.is_some() {
            self.touched.push(key.into());
        }
    }
}

impl Service {
    fn spread_by(&self, key: &str, rules: &Rules) -> Spread {
        let mut sites = self.slices.values().flat_map(|slice| &slice.sites).flatten();
        match sites.next().filter(|_| !rules.is_open(key)) {
            None => Spread::Nowhere,
            Some(first) if sites.all(|site| site == first) => Spread::One(first.clone()),
            Some(_) => Spread::Many,
        }
    }

    fn placeholder(&self, kinds: u64) -> Option<Split> {
        let by_site = match &self.spread {
            Spread::Nowhere => return None,
            Spread::One(site) => [(site.clone(), None)].into(),
            Spread::Many => HashMap::new(),
        };
        let Slice { object, address_type, .. } = self.slices.values().min_by_key(|slice| &slice.address_type)?;
        let name = object.header.metadata.labels.get(SERVICE_NAME)?;
        Some(Split { by_site, rest: slice::placeholder(object, name, address_type, kinds) })
    }
}
