//! An image's name, completed as containerd completes it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use container_image_dist_ref::ImgRef;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use crate::{Malformed, malformed};

const DOCKER_HUB: &str = "docker.io";
/// A name has up to 255 characters, a tag 128, and a digest 71.
const MAX_LENGTH: usize = 512;

/// Which image of a repository is meant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

/// The name of an image. Two that mean the same are equal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ImageName {
    /// A host, with or without a port.
    pub registry: String,
    pub path: String,
    pub version: Version,
}

impl ImageName {
    /// Gives the name without its version.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }

    /// Whether the registry is on the asker's own host, and so may speak plain HTTP.
    pub fn is_on_loopback(&self) -> bool {
        let without_port = self.registry.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        let host = without_port.map_or(&*self.registry, |(host, _)| host).trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Gives the repository's URL, without its scheme.
    pub fn location(&self) -> String {
        let host = if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry };
        format!("{host}/v2/{}", self.path)
    }
}

impl FromStr for ImageName {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let invalid = || malformed!("{text:.300} is no image's name");
        let is_host = |it: &str| it.contains(['.', ':']) || it == "localhost" || it.contains(char::is_uppercase);
        let (registry, rest) = match text.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((host, rest)) if is_host(host) => (host, rest),
            _ => (DOCKER_HUB, text),
        };
        let library = if registry == DOCKER_HUB && !rest.contains('/') { "library/" } else { "" };
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        let whole = format!("{registry}/{library}{rest}");
        if text.len() > MAX_LENGTH || !whole.is_ascii() || whole.contains('@') {
            return Err(invalid());
        }
        let parsed = ImgRef::new(&whole).map_err(|_| invalid())?;
        let tag = parsed.tag();
        let name = tag.and_then(|tag| whole.strip_suffix(tag)?.strip_suffix(':')).unwrap_or(&whole);
        let version = match digest {
            Some(digest) => Version::Digest(digest.parse()?),
            None => Version::Tag(tag.unwrap_or("latest").into()),
        };
        let path = name.get(registry.len() + 1..).ok_or_else(invalid)?;
        Ok(Self { registry: registry.into(), path: path.into(), version })
    }
}

impl TryFrom<String> for ImageName {
    type Error = Malformed;

    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl From<ImageName> for String {
    fn from(name: ImageName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => f.write_str(tag),
            Self::Digest(digest) => write!(f, "{digest}"),
        }
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(f, "{}{separator}{}", self.repository(), self.version)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
    ephemeral_containers: Vec<Container>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    #[serde(alias = "reference")]
    image: String,
}

#[derive(Deserialize)]
struct Volume {
    image: Option<Container>,
}

/// Gives the images that the cluster has given a node with this pod. A mirror pod has none, since its node has made it.
pub fn names_in_pod(json: &[u8]) -> Vec<ImageName> {
    let annotations = crate::api::json::find(json, "metadata.annotations");
    let annotations = annotations.and_then(|it| serde_json::from_slice::<serde_json::Value>(it).ok());
    if annotations.is_some_and(|all| all.get("kubernetes.io/config.mirror").is_some()) {
        return Vec::new();
    }
    let spec = crate::api::json::find(json, "spec").and_then(|it| serde_json::from_slice(it).ok());
    let PodSpec { init_containers, containers, ephemeral_containers, volumes } = spec.unwrap_or_default();
    let all = [init_containers, containers, ephemeral_containers].into_iter().flatten();
    all.chain(volumes.into_iter().flat_map(|it| it.image)).filter_map(|it| it.image.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_is_completed_as_containerd_does_it() {
        let digest = Digest::of(b"");
        for (text, expected) in [
            ("till", "docker.io/library/till:latest".into()),
            ("shop/till:2", "docker.io/shop/till:2".into()),
            ("index.docker.io/till:2", "docker.io/library/till:2".into()),
            ("localhost/till", "localhost/till:latest".into()),
            ("example.com:5000/a/b_c__d--e:v1.2_x-Y", "example.com:5000/a/b_c__d--e:v1.2_x-Y".into()),
            ("10.0.0.1:5000/till:5000", "10.0.0.1:5000/till:5000".into()),
            ("[::1]:5000/till", "[::1]:5000/till:latest".into()),
            (&format!("example.com/till:2@{digest}"), format!("example.com/till@{digest}")),
        ] {
            assert_eq!(text.parse::<ImageName>().map(|it| it.to_string()), Ok(expected));
        }
        for text in
            ["", "a.b/", "a.b/../c", "a.b/c?d", "a.b#/c", "a@b.c/d", "a.b/Till", "a.b/c:", "a.b/c@md5:00", "a.b/c:ü"]
        {
            assert!(text.parse::<ImageName>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_registry_on_loopback_may_speak_plain_http() {
        for (host, expected) in
            [("localhost", true), ("127.1.0.1:80", true), ("[::1]", true), ("localhost.a:80", false)]
        {
            assert_eq!(format!("{host}/a").parse::<ImageName>().unwrap().is_on_loopback(), expected, "{host}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_name_is_refused_or_stays_inside_its_repository(text in "([ab1.:/]|[aB1.:/@_\\[\\]?#% ü-]){0,14}|a\\.b/[a1]{250,260}(:[a1]{120,135})?") {
            if let Ok(name) = text.parse::<ImageName>() {
                let url = format!("{}/{}", name.location(), name.version);
                prop_assert!(!url.contains(['?', '#', '%', '@', ' ']) && !url.contains("/."), "{}", url);
                prop_assert_eq!(name.to_string().parse(), Ok(name));
            }
        }
    }
}
