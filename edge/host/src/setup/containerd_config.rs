//! Edits containerd's configuration, and keeps the owner's comments and order.

use anyhow::Context;
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use crate::runtime::Settings;

const RUNC: &str = "io.containerd.runc.v2";

/// Whether pods need a change. With cgroup v2, systemd must be the only one that manages cgroups.
pub fn is_due(settings: &Settings, has_cgroup_v2: bool) -> bool {
    (has_cgroup_v2 && !settings.has_systemd_cgroups) || settings.runtime_type.is_empty()
}

/// Gives a table, which it makes if need be.
pub fn table<'a>(parent: &'a mut dyn TableLike, name: &str) -> anyhow::Result<&'a mut dyn TableLike> {
    let mut new = Table::new();
    new.set_implicit(true);
    parent.entry(name).or_insert(Item::Table(new)).as_table_like_mut().with_context(|| format!("{name} is no table"))
}

/// Reads the file's text. One that has no settings gets a version.
pub fn parse(text: &str) -> anyhow::Result<DocumentMut> {
    let mut config: DocumentMut =
        text.parse().map_err(|error: toml_edit::TomlError| anyhow::anyhow!("{}", error.message()))?;
    if !config.contains_key("version") && !config.contains_key("plugins") && !config.contains_key("disabled_plugins") {
        config.insert("version", value(2));
    }
    Ok(config)
}

/// Gives the file's text with a type and systemd's cgroups for `runtime`. A table that has only options loses the
/// default type.
pub fn edit(text: &str, runtime: &str) -> anyhow::Result<String> {
    let mut config = parse(text)?;
    let plugin = match config.get("version").and_then(Item::as_integer) {
        None | Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(_) => "io.containerd.cri.v1.runtime",
    };
    let path = ["plugins", plugin, "containerd", "runtimes", runtime];
    let runtime = path.into_iter().try_fold(config.as_table_mut() as &mut dyn TableLike, table)?;
    if runtime.get("runtime_type").and_then(Item::as_str).is_none_or(str::is_empty) {
        runtime.insert("runtime_type", value(RUNC));
    }
    table(runtime, "options")?.insert("SystemdCgroup", value(true));
    Ok(config.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_gets_a_type_and_the_option_and_keeps_the_rest() {
        let cri = "io.containerd.grpc.v1.cri";
        let debian =
            format!("version = 2\n# mine\n[plugins]\n  [plugins.\"{cri}\".cni]\n    bin_dir = \"/usr/lib/cni\"\n");
        let only_options =
            format!("{debian}[plugins.\"{cri}\".containerd.runtimes.runc.options]\nSystemdCgroup = true\n");
        for (text, plugin) in [
            (debian.clone(), cri),
            (format!("\u{feff}{}", debian.replace('\n', "\r\n")), cri),
            (only_options, cri),
            (format!("version = 2\n[plugins.\"{cri}\"]\ncontainerd = {{ snapshotter = \"native\" }}\n"), cri),
            (String::new(), cri),
            ("disabled_plugins = []".into(), "cri"),
            ("version = 3".into(), "io.containerd.cri.v1.runtime"),
        ] {
            let edited = edit(&text, "runc").unwrap();
            let config: DocumentMut = edited.parse().unwrap();
            let runc = &config["plugins"][plugin]["containerd"]["runtimes"]["runc"];
            assert_eq!(runc["runtime_type"].as_str(), Some(RUNC), "{edited}");
            assert_eq!(runc["options"]["SystemdCgroup"].as_bool(), Some(true), "{edited}");
            assert!(
                ["# mine", "bin_dir", "native"].iter().all(|it| text.contains(it) == edited.contains(it)),
                "{edited}"
            );
            assert_eq!(edit(&edited, "runc").unwrap(), edited);
        }
        assert_eq!(edit("plugins = 1", "runc").unwrap_err().to_string(), "plugins is no table");
    }
}
