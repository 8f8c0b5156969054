//! Which representation a client gets for its `Accept` header. All of ours are JSON.

/// What a Table's rows carry.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Include {
    Nothing,
    #[default]
    Metadata,
    Object,
}

/// The form in which objects are written. The versions are those of `meta.k8s.io`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Shape {
    #[default]
    Objects,
    Table(&'static str, Include),
    Metadata(&'static str),
    MetadataList(&'static str),
}

/// One of the JSON types that a client accepts, by its parameters.
struct Offer<'a>(Vec<(&'a str, &'a str)>);

impl Offer<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }
}

/// The best first.
fn offers(accept: &str) -> Vec<Offer<'_>> {
    let accept = if accept.trim().is_empty() { "*/*" } else { accept };
    let mut offers: Vec<_> = accept
        .split(',')
        .filter_map(|clause| {
            let mut parts = clause.split(';').map(str::trim);
            let vagueness = ["application/json", "application/*", "*/*"].iter().position({
                let media_type = parts.next()?;
                move |ours| *ours == media_type
            })?;
            let offer = Offer(parts.filter_map(|part| part.split_once('=')).collect());
            let quality: f32 = offer.get("q").map_or(1.0, |quality| quality.parse().unwrap_or_default());
            Some((quality, vagueness, offer))
        })
        .collect();
    offers.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    offers.into_iter().map(|(_, _, offer)| offer).collect()
}

/// Picks the shape that the client likes best, if it accepts any of ours.
pub fn negotiate(accept: &str, include: Include) -> Option<Shape> {
    offers(accept).iter().find_map(|offer| {
        if ["as", "g", "v"].iter().all(|name| offer.get(name).is_none()) {
            return Some(Shape::Objects);
        }
        let version = ["v1", "v1beta1"]
            .into_iter()
            .find(|&it| offer.get("v") == Some(it) && offer.get("g") == Some("meta.k8s.io"))?;
        match offer.get("as")? {
            "Table" => Some(Shape::Table(version, include)),
            "PartialObjectMetadata" => Some(Shape::Metadata(version)),
            "PartialObjectMetadataList" => Some(Shape::MetadataList(version)),
            _ => None,
        }
    })
}

/// The form in which a discovery document is written.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DiscoveryShape {
    Legacy,
    Aggregated,
}

/// Picks the form of a discovery document that the client likes best, if it accepts any of ours.
pub fn negotiate_discovery(accept: &str, has_aggregated: bool) -> Option<DiscoveryShape> {
    offers(accept).iter().find_map(|offer| match ["as", "g", "v"].map(|name| offer.get(name)) {
        [None, None, None] => Some(DiscoveryShape::Legacy),
        [Some("APIGroupDiscoveryList"), Some("apidiscovery.k8s.io"), Some("v2")] if has_aggregated => {
            Some(DiscoveryShape::Aggregated)
        }
        _ => None,
    })
}
