//! The one image that pods and their sandboxes run: a static BusyBox.

use holdfast_proto::sync::digest::sha256_hex;
use serde_json::json;

pub const NAME: &str = "example.com/busybox:1";

fn archive(files: &[(&str, &[u8])], links: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let header = |kind, size| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size);
        header
    };
    for (path, content) in files {
        archive.append_data(&mut header(tar::EntryType::Regular, content.len() as u64), path, *content).unwrap();
    }
    for path in links {
        archive.append_link(&mut header(tar::EntryType::Symlink, 0), path, "busybox").unwrap();
    }
    archive.into_inner().unwrap()
}

/// For `ctr images import`.
pub fn build() -> Vec<u8> {
    let busybox = std::fs::read(which::which("busybox").unwrap()).unwrap();
    // conda-forge's kubectl links no library, but still names the loader.
    let loader =
        if cfg!(target_arch = "aarch64") { "/lib/ld-linux-aarch64.so.1" } else { "/lib64/ld-linux-x86-64.so.2" };
    let layer = archive(
        &[("bin/busybox", &busybox), (&loader[1..], &std::fs::read(loader).unwrap())],
        &["bin/sh", "bin/cat", "bin/httpd", "bin/mkdir", "bin/mv", "bin/sleep", "bin/wget"],
    );
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": { "Cmd": ["/bin/sleep", "1000000"], "Env": ["PATH=/bin"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256_hex(&layer))] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"] }]);
    let (config, manifest) = (config.to_string(), manifest.to_string());
    archive(&[("layer.tar", &layer), ("config.json", config.as_bytes()), ("manifest.json", manifest.as_bytes())], &[])
}
