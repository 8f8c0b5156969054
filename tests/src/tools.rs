//! Finds etcd, kube-apiserver, kubectl and helm, or fetches them.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use holdfast_proto::digest::sha256_hex;

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.5.21";
const HELM: &str = "3.19.0";

/// Where to look, in the order of the fields.
pub struct Finder {
    pub assets: Option<PathBuf>,
    pub path: OsString,
    pub cache: PathBuf,
    /// Takes the place of `https://` in the makers' addresses.
    pub download_prefix: String,
}

pub struct Release {
    pub file: String,
    pub checksums: String,
}

/// Where a tool's makers publish it, without the scheme.
pub fn release(name: &str) -> Release {
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let beside = |file: String, suffix| Release { checksums: format!("{file}.{suffix}"), file };
    match name {
        "etcd" | "etcdctl" => {
            let folder = format!("github.com/etcd-io/etcd/releases/download/v{ETCD}");
            Release {
                file: format!("{folder}/etcd-v{ETCD}-linux-{arch}.tar.gz"),
                checksums: format!("{folder}/SHA256SUMS"),
            }
        }
        "helm" => beside(format!("get.helm.sh/helm-v{HELM}-linux-{arch}.tar.gz"), "sha256sum"),
        _ => beside(format!("dl.k8s.io/release/v{KUBERNETES}/bin/linux/{arch}/{name}"), "sha256"),
    }
}

pub async fn tool(name: &str) -> PathBuf {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let finder = Finder {
        assets: env::var_os("KUBEBUILDER_ASSETS").map(Into::into),
        path: env::var_os("PATH").unwrap_or_default(),
        cache: env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or(env::home_dir().map(|home| home.join(".cache")))
            .unwrap_or(env::temp_dir())
            .join("holdfast"),
        download_prefix: "https://".into(),
    };
    finder.find(name).await.unwrap_or_else(|error| {
        panic!("{name} is not in KUBEBUILDER_ASSETS or on PATH, and cannot be fetched: {error:#}")
    })
}

/// Unlike `eprintln!`, this shows during a test too.
fn progress(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

impl Finder {
    pub async fn find(&self, name: &str) -> Result<PathBuf> {
        let on_path = |name: &str| which::which_in(name, Some(&self.path), "/").ok();
        if let Some(found) =
            self.assets.as_ref().map(|assets| assets.join(name)).filter(|it| it.is_file()).or(on_path(name))
        {
            return Ok(found);
        }
        let cache = self.cache.join(KUBERNETES);
        fs::create_dir_all(&cache)?;
        let lock = File::open(&cache)?;
        lock.lock()?;
        let (prefix, installed, downloaded) = (cache.join("conda"), cache.join("conda-installed"), cache.join(name));
        if !installed.exists()
            && !downloaded.exists()
            && let Some(conda) = ["micromamba", "mamba", "conda"].into_iter().find_map(on_path)
        {
            match install(&conda, &prefix) {
                Ok(()) => fs::write(&installed, "")?,
                Err(error) => progress(&format!("{error:#}; trying the makers' downloads\n")),
            }
        }
        if installed.exists() && prefix.join("bin").join(name).exists() {
            return Ok(prefix.join("bin").join(name));
        }
        if !downloaded.exists() {
            self.download(name, &downloaded).await?;
        }
        Ok(downloaded)
    }

    async fn download(&self, name: &str, to: &Path) -> Result<()> {
        let Release { file, checksums } = release(name);
        let checksums = String::from_utf8(self.fetch(&checksums).await?)?;
        let file_name = file.rsplit('/').next().unwrap_or_default();
        // A line is a checksum, and then its file's name unless there is only one file.
        let expected = checksums.lines().find_map(|line| {
            let mut words = line.split_whitespace();
            words.next().filter(|_| words.next().is_none_or(|it| it.trim_start_matches('*') == file_name))
        });
        let bytes = self.fetch(&file).await?;
        ensure!(expected == Some(&sha256_hex(&bytes)), "{file} does not match its published checksum");

        let mut program = tempfile::NamedTempFile::new_in(&self.cache)?;
        if file.ends_with(".tar.gz") {
            let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..]));
            let entry = archive.entries()?.flatten().find(|entry| entry.path().is_ok_and(|path| path.ends_with(name)));
            std::io::copy(&mut entry.with_context(|| format!("{file} holds no {name}"))?, &mut program)?;
        } else {
            program.write_all(&bytes)?;
        }
        program.as_file().set_permissions(Permissions::from_mode(0o755))?;
        program.persist(to)?;
        Ok(())
    }

    async fn fetch(&self, address: &str) -> Result<Vec<u8>> {
        holdfast_common::tls::install_provider();
        let client = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(20))
            .read_timeout(Duration::from_secs(60))
            .build()?;
        let mut response = client.get(format!("{}{address}", self.download_prefix)).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        progress(&format!("Downloading {address} "));
        while let Some(piece) = response.chunk().await? {
            progress(&".".repeat(((bytes.len() + piece.len()) >> 22) - (bytes.len() >> 22)));
            bytes.extend_from_slice(&piece);
        }
        progress(" done\n");
        Ok(bytes)
    }
}

fn install(conda: &Path, prefix: &Path) -> Result<()> {
    progress(&format!(
        "Installing etcd, Kubernetes {KUBERNETES} and Helm from conda-forge into {}\n",
        prefix.display()
    ));
    let _ = fs::remove_dir_all(prefix);
    let mut command = Command::new(conda);
    command.args(["create", "--yes", "--override-channels", "-c", "conda-forge", "-p"]).arg(prefix);
    command.args([
        &format!("kubernetes-server={KUBERNETES}"),
        &format!("kubernetes-client={KUBERNETES}"),
        "etcd",
        "kubernetes-helm",
    ]);
    ensure!(command.stdout(std::io::stderr()).status()?.success(), "{} failed", conda.display());
    Ok(())
}
