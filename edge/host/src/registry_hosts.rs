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

/// The directory that containerd goes by.
pub struct Hosts(PathBuf);

impl Hosts {
    /// `None` if it has none.
    pub fn of(settings: &Settings) -> Option<Self> {
        let in_file = || configured_path(&system::read(CONTAINERD_CONFIG).parse().ok()?).map(String::from);
        let paths = settings.hosts_directory.clone().or_else(in_file)?;
        paths.split(':').next().filter(|path| !path.is_empty()).map(|path| Self(path.into()))
    }

    /// Whether containerd asks the agent's mirror for this image, if no other has it.
    pub fn lead_to(&self, mirror: SocketAddr, image: &str) -> bool {
        let Ok(ImageName { registry, .. }) = image.parse() else { return false };
        let with_underscores = registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
        let names = with_underscores.into_iter().chain([registry, DEFAULT.into()]);
        let Some(directory) = names.map(|name| self.0.join(name)).find(|path| path.exists()) else { return false };
        let Ok(hosts) = system::read(directory.join(FILE)).parse::<DocumentMut>() else { return false };
        let url = format!("http://{mirror}");
        hosts.get("server").and_then(Item::as_str) == Some(&url)
            || hosts.get("host").is_some_and(|it| it.get(&url).is_some())
    }
}
