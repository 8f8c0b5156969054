//! Has containerd pull through the agent, and keeps the mirrors that its owner has.
//!
//! containerd takes either a directory of `hosts.toml` files or the older tables `mirrors` and `configs.*.tls`, and never
//! both. So those tables are moved into the directory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use super::containerd_config::{parse, table};
use crate::places::MIRROR;
use crate::registry_hosts::{self, DEFAULT, FILE};

const USUAL_DIRECTORY: &str = "/etc/containerd/certs.d";
const DOCKER_HUB: &str = "docker.io";

/// containerd's files as they should be.
pub struct Edited {
    pub config: String,
    /// Each `hosts.toml` that is to be written, by its path.
    pub hosts: BTreeMap<PathBuf, String>,
}

/// Gives the host that containerd contacts for a registry, and by which it finds its settings.
fn host_of(registry: &str) -> &str {
    if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry }
}

fn members(item: Option<&Item>) -> impl Iterator<Item = (&str, &Item)> {
    item.and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter)
}

/// Edits the text of containerd's configuration. `running` is the directory that containerd goes by now, if it says so.
/// `read` gives the text of a file, which is empty for a directory, or `None` if there is nothing.
pub fn edit(text: &str, running: Option<&str>, read: impl Fn(&Path) -> Option<String>) -> anyhow::Result<Edited> {
    let mut config = parse(text)?;
    let paths = registry_hosts::configured_path(&config).into_iter().chain(running).find(|it| !it.is_empty());
    // Releases from 2.2 on ignore a list, so it keeps only what is in use.
    let listed = paths.unwrap_or(USUAL_DIRECTORY).split(':').enumerate();
    let in_use: Vec<_> =
        listed.filter(|(place, path)| *place == 0 || read(path.as_ref()).is_some()).map(|it| it.1).collect();
    // In an earlier one, the default would hide the files of those after it.
    let (directory, paths) = (PathBuf::from(in_use.last().unwrap_or(&USUAL_DIRECTORY)), in_use.join(":"));
    let is_set = registry_hosts::configured_path(&config) == Some(&paths);
    let path = ["plugins", registry_hosts::plugin(&config), "registry"];
    let registry = path.into_iter().try_fold(config.as_table_mut() as &mut dyn TableLike, table)?;

    let (mirrors, configs) = (registry.remove("mirrors"), registry.get("configs").cloned());
    let names = members(mirrors.as_ref()).chain(members(configs.as_ref())).map(|(name, _)| name);
    let names = names.map(|name| if name == host_of(DOCKER_HUB) { DOCKER_HUB } else { name });
    let mut hosts = BTreeMap::new();
    for name in names.chain(["*"]).collect::<BTreeSet<_>>() {
        ensure!(!name.contains('/') && !name.starts_with('.'), "{name} is no registry");
        let path = directory.join(if name == "*" { DEFAULT } else { name }).join(FILE);
        let before = read(&path).unwrap_or_default();
        if before.is_empty() || name == "*" {
            let edited = edit_hosts(&before, name, mirrors.as_ref(), configs.as_ref());
            hosts.insert(path.clone(), edited.with_context(|| path.display().to_string())?);
        }
    }
    let all_configs =
        registry.get_mut("configs").and_then(Item::as_table_like_mut).into_iter().flat_map(|it| it.iter_mut());
    all_configs.filter_map(|(_, it)| it.as_table_like_mut()).for_each(|it| _ = it.remove("tls"));
    if !is_set {
        registry.insert("config_path", value(paths));
    }
    let is_same = is_set && mirrors.is_none() && members(configs.as_ref()).all(|(_, it)| it.get("tls").is_none());
    Ok(Edited { config: if is_same { text.into() } else { config.to_string() }, hosts })
}

/// The owner's mirrors come first. The agent takes the place of the registry itself, so that containerd never goes there
/// unasked. A registry with credentials or a CA in containerd's configuration stays direct, since the hub has neither.
fn edit_hosts(before: &str, name: &str, mirrors: Option<&Item>, configs: Option<&Item>) -> anyhow::Result<String> {
    let mut hosts: DocumentMut =
        before.parse().map_err(|error: toml_edit::TomlError| anyhow::anyhow!("{}", error.message()))?;
    let settings_of = |host: &str| configs.and_then(|all| all.get(host));
    match settings_of(host_of(name)).or(settings_of(name)) {
        Some(settings) => add_tls(hosts.as_table_mut(), settings),
        None if hosts.contains_key("server") => {}
        None => _ = hosts.insert("server", value(format!("http://{MIRROR}"))),
    }
    // containerd 1.6 ignores a file without this table.
    let all =
        hosts.entry("host").or_insert(Item::Table(Table::new())).as_table_like_mut().context("host is no table")?;
    let of_name = mirrors.and_then(|it| it.get(name).or(it.get("*"))?.get("endpoint")?.as_array());
    for endpoint in of_name.into_iter().flatten().filter_map(|it| it.as_str()) {
        let url = if endpoint.contains("://") { endpoint.into() } else { format!("https://{endpoint}") };
        if url.trim_end_matches('/') == format!("https://{}", host_of(name)) {
            continue;
        }
        let parsed: http::Uri = url.parse().with_context(|| format!("{endpoint} is no URL"))?;
        let mut host = Table::new();
        host.insert("capabilities", value(Array::from_iter(["pull", "resolve"])));
        if parsed.path() != "/" {
            host.insert("override_path", value(true));
        }
        if let Some(settings) = parsed.authority().and_then(|it| settings_of(it.as_str())) {
            add_tls(&mut host, settings);
        }
        all.insert(&url, Item::Table(host));
    }
    Ok(hosts.to_string())
}

fn add_tls(host: &mut Table, settings: &Item) {
    let setting = |name| settings.get("tls")?.get(name);
    let file = |name| setting(name)?.as_str().filter(|path| !path.is_empty());
    if let Some(ca) = file("ca_file") {
        host.insert("ca", value(ca));
    }
    if let Some((certificate, key)) = file("cert_file").zip(file("key_file")) {
        host.insert("client", value(Array::from_iter([Array::from_iter([certificate, key])])));
    }
    if setting("insecure_skip_verify").and_then(Item::as_bool) == Some(true) {
        host.insert("skip_verify", value(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts_of(edited: &Edited, path: &str) -> DocumentMut {
        edited.hosts[&Path::new(path).join(FILE)].parse().unwrap()
    }

    #[test]
    fn the_owners_mirrors_and_certificates_move_into_the_directory() {
        let registry = r#"plugins."io.containerd.grpc.v1.cri".registry"#;
        let text = format!(
            "\u{feff}version = 2\r\n# mine\r\n[{registry}.mirrors.\"docker.io\"]\r\nendpoint = [\"https://near:5000\", \"far/v2/hub\"]\r\n\
             [{registry}.configs.\"near:5000\"]\r\ntls.ca_file = \"/near.crt\"\r\nauth.username = \"shop\"\r\n"
        );
        let edited = edit(&text, Some(""), |_| None).unwrap();
        assert!(
            !edited.config.contains("mirrors") && !edited.config.contains("tls") && edited.config.contains("username")
        );
        assert_eq!(registry_hosts::configured_path(&edited.config.parse().unwrap()), Some(USUAL_DIRECTORY));

        let [docker, near, others] =
            ["docker.io", "near:5000", DEFAULT].map(|it| hosts_of(&edited, &format!("{USUAL_DIRECTORY}/{it}")));
        assert_eq!(
            Vec::from_iter(members(docker.get("host")).map(|(url, _)| url)),
            ["https://near:5000", "https://far/v2/hub"]
        );
        assert_eq!([&docker["host"]["https://near:5000"]["ca"], &near["ca"]].map(Item::as_str), [Some("/near.crt"); 2]);
        let server = |hosts: &DocumentMut| hosts.get("server").map(|it| it.as_str().unwrap().to_owned());
        let agent = Some("http://127.0.0.1:10551".to_owned());
        assert_eq!([&docker, &near, &others].map(server), [agent.clone(), None, agent]);

        let again = edit(&edited.config, None, |path| edited.hosts.get(path).cloned()).unwrap();
        assert!(again.config == edited.config && again.hosts.iter().all(|(path, text)| edited.hosts[path] == *text));
    }

    #[test]
    fn directories_that_are_in_use_keep_their_files() {
        let text =
            "version = 3\n[plugins.\"io.containerd.cri.v1.images\".registry]\nconfig_path = \"/first:/mine:/unused\"\n";
        let edited =
            edit(text, None, |path| path.starts_with("/mine").then(|| "[host.\"http://peer\"]\n".into())).unwrap();
        let others = hosts_of(&edited, "/mine/_default");
        assert!(
            edited.hosts.len() == 1 && others["host"].get("http://peer").is_some() && others.contains_key("server")
        );
        assert!(edited.config.contains("\"/first:/mine\""));
    }

    #[test]
    fn docker_hub_is_known_by_its_host_too() {
        let docker = |setting: &str| {
            let edited = edit(&format!("[plugins.cri.registry]\n{setting}"), None, |_| None).unwrap();
            hosts_of(&edited, &format!("{USUAL_DIRECTORY}/docker.io")).to_string()
        };
        assert_eq!(docker(r#"configs."registry-1.docker.io".auth.username = "shop""#), "[host]\n");
        assert!(!docker(r#"mirrors."docker.io".endpoint = ["https://registry-1.docker.io"]"#).contains("docker.io"));
    }
}
