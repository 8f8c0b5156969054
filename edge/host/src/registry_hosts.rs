//! containerd's directory of `hosts.toml` files, which say where each registry's images come from.

use std::net::SocketAddr;
use std::path::PathBuf;

use holdfast_proto::images::ImageName;
use toml_edit::{DocumentMut, Item};

use super::places::CONTAINERD_CONFIG;
use super::runtime::Settings;
use super::system;

/// The directory of the file that counts for a registry without one of its own.
pub const DEFAULT: &str = "_default";
/// The name of each file.
pub const FILE: &str = "hosts.toml";

/// Gives the name of the plugin that pulls images, in a configuration of this version.
pub fn plugin(config: &DocumentMut) -> &'static str {
    match config.get("version").and_then(Item::as_integer) {
        None | Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(_) => "io.containerd.cri.v1.images",
    }
}

/// Gives the `config_path` of a configuration.
pub fn configured_path(config: &DocumentMut) -> Option<&str> {
    config.get("plugins")?.get(plugin(config))?.get("registry")?.get("config_path")?.as_str()
}

/// The directories that containerd goes by, in their order.
pub struct Hosts(Vec<PathBuf>);

impl Hosts {
    /// Finds them for the containerd that runs.
    pub fn of(settings: &Settings) -> Self {
        let in_file = || configured_path(&system::read(CONTAINERD_CONFIG).parse().ok()?).map(String::from);
        let paths = settings.hosts_directory.clone().or_else(in_file).unwrap_or_default();
        Self(paths.split(':').filter(|path| !path.is_empty()).map(PathBuf::from).collect())
    }

    /// Whether containerd asks the agent's mirror for this image, before any other.
    pub fn lead_to(&self, mirror: SocketAddr, image: &str) -> bool {
        let Ok(ImageName { registry, .. }) = image.parse() else { return false };
        let with_underscores = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
        let names: Vec<_> = with_underscores.into_iter().chain([registry, DEFAULT.into()]).collect();
        let mut directories = self.0.iter().flat_map(|root| names.iter().map(|name| root.join(name)));
        let Some(directory) = directories.find(|path| path.exists()) else { return false };
        let Ok(hosts) = system::read(directory.join(FILE)).parse::<DocumentMut>() else { return false };
        let first = hosts.get("host").and_then(|it| it.as_table_like()?.iter().next()).map(|(url, _)| url);
        first.or(hosts.get("server").and_then(Item::as_str)) == Some(&format!("http://{mirror}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_comes_through_the_agent_only_if_no_other_mirror_is_asked_first() {
        let (root, server) = (tempfile::tempdir().unwrap(), "server = \"http://127.0.0.1:10551\"");
        for (name, hosts) in [(DEFAULT, "[host]"), ("docker.io", "[host.\"https://near\"]")] {
            system::write(&root.path().join(name).join(FILE), format!("{server}\r\n{hosts}").as_bytes(), 0o644)
                .unwrap();
        }
        let leads = |image| Hosts(vec![root.path().into()]).lead_to(crate::places::MIRROR, image);
        assert_eq!(["example.com:5000/till", "till"].map(leads), [true, false]);
    }
}
