//! Debian's `docker-registry`, behind a link that can be broken.

use std::net::SocketAddr;
use std::path::PathBuf;

use base64::prelude::*;
use bytes::Bytes;
use holdfast_proto::images::Digest;
use holdfast_proto::images::documents::MANIFEST;
use http::Method;
use serde_json::{Value, json};

use super::side_server::{SERVICE, SideServer};
use super::{Image, descriptor};
use crate::api::Api;
use crate::cluster::Cluster;
use crate::process::{Process, free_address};
use crate::relay::Relay;

/// The name of the Secret with its password.
pub const PULL_SECRET: &str = "registry";
pub const LOGIN: &str = "shop:sesame";
const HTPASSWD: &str = "shop:$2b$04$GkhFD24yYY8RsQq10sGileTEWcUhunqQkuG8hch.zj7CvR4.GXbLK";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// What kind of registry it is. All but the first have a certificate from the cluster's CA, which is in `ca.crt`.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With a password.
    Plain,
    Open,
    Basic,
    /// It also redirects to a blob store.
    Tokens,
}

pub struct Registry {
    pub link: Relay,
    pub side: SideServer,
    pub storage: PathBuf,
    kind: Kind,
    api: Api,
    _process: Process,
}

/// Gives the header for `USER:PASSWORD`.
pub fn basic(login: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

impl Registry {
    /// Its link listens at `address`, whose port may be 0.
    pub async fn start(cluster: &Cluster, address: SocketAddr, kind: Kind) -> Self {
        assert!(which::which("docker-registry").is_ok(), "docker-registry is missing; install the package");
        let own = free_address();
        let home = cluster.path(&format!("registry-{}", own.port()));
        cluster.pki.write_for_server(&home, &address.ip().to_string());
        let (storage, side) = (home.join("storage"), SideServer::start(home.join("storage")).await);
        side.state.lock().accepted.push(basic(LOGIN));
        std::fs::write(home.join("htpasswd"), HTPASSWD).unwrap();
        std::fs::write(home.join("tokens.crt"), side.signer.certificate.pem()).unwrap();

        let mut config = json!({
            "version": 0.1,
            "storage": { "filesystem": { "rootdirectory": storage } },
            "http": { "addr": own, "relativeurls": true },
        });
        if kind != Kind::Plain {
            config["http"]["tls"] = json!({ "certificate": home.join("tls.crt"), "key": home.join("tls.key") });
        }
        match kind {
            Kind::Open => {}
            Kind::Plain | Kind::Basic => {
                config["auth"]["htpasswd"] = json!({ "realm": "shop", "path": home.join("htpasswd") })
            }
            Kind::Tokens => {
                let (url, certificates) = (format!("http://{}", side.address), home.join("tokens.crt"));
                config["auth"]["token"] = json!({ "realm": format!("{url}/token"), "service": SERVICE, "issuer": SERVICE, "rootcertbundle": certificates });
                config["middleware"]["storage"] = json!([{ "name": "redirect", "options": { "baseurl": url } }]);
            }
        }
        std::fs::write(home.join("config.yaml"), config.to_string()).unwrap();
        let mut command = cluster.command("docker-registry");
        let mut process = Process::spawn(command.arg("serve").arg(home.join("config.yaml")), home.join("registry.log"));
        let api = Api::new(format!("{}://{own}", if kind == Kind::Plain { "http" } else { "https" }));
        process.until("the registry serves", async || api.get("/").await.code == 200).await;
        Self { link: Relay::at(address, own).await, side, storage, kind, api, _process: process }
    }

    /// Gives the whole name of `REPOSITORY:TAG`.
    pub fn name(&self, image: &str) -> String {
        format!("{}/{image}", self.link.address)
    }

    /// A pull Secret with this `USER:PASSWORD`.
    pub fn secret(&self, login: &str) -> Value {
        let auths = json!({ self.link.address.to_string(): { "auth": BASE64_STANDARD.encode(login) } });
        let data = json!({ ".dockerconfigjson": json!({ "auths": auths }).to_string() });
        json!({ "metadata": { "name": PULL_SECRET }, "type": "kubernetes.io/dockerconfigjson", "stringData": data })
    }

    fn writer(&self, repository: &str) -> Api {
        match self.kind {
            Kind::Tokens => self.api.with_token(&self.side.signer.token(repository, &["pull", "push"])),
            _ => self.api.with_headers(&[("authorization", basic(LOGIN))]),
        }
    }

    /// Pushes an image as `REPOSITORY:TAG`, and gives its whole name.
    pub async fn push(&self, name: &str, image: &Image) -> String {
        let (repository, version) = name.split_once(':').unwrap();
        let api = self.writer(repository);
        for blob in &image.blobs {
            let begun = api.send(Method::POST, &format!("/v2/{repository}/blobs/uploads/"), "", "").await;
            let path = format!("{}&digest={}", begun.header("location").unwrap(), Digest::of(blob));
            api.send(Method::PUT, &path, "application/octet-stream", blob.clone()).await.expect(201);
        }
        api.send(Method::PUT, &format!("/v2/{repository}/manifests/{version}"), MANIFEST, image.manifest.clone())
            .await
            .expect(201);
        self.name(name)
    }

    /// Pushes an index with an image for each architecture, and gives its digest.
    pub async fn push_index(&self, name: &str, images: &[(&str, &Image)]) -> Digest {
        let (repository, tag) = name.split_once(':').unwrap();
        let mut manifests = Vec::new();
        for (architecture, image) in images {
            self.push(&format!("{repository}:{}", image.digest()), image).await;
            let mut entry = descriptor(MANIFEST, &image.manifest);
            entry["platform"] = json!({ "os": "linux", "architecture": architecture });
            manifests.push(entry);
        }
        let index = Bytes::from(json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }).to_string());
        self.writer(repository)
            .send(Method::PUT, &format!("/v2/{repository}/manifests/{tag}"), INDEX, index.clone())
            .await
            .expect(201);
        Digest::of(&index)
    }
}
