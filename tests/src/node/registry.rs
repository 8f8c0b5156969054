//! Debian's `docker-registry`, with a password, behind a link that can be broken.

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::*;
use holdfast_proto::sync::digest::sha256_hex;
use http::Method;
use serde_json::{Value, json};

use super::{REGISTRY, Site, image};
use crate::api::Api;
use crate::process::{Process, free_address};
use crate::relay::{Mode, Relay};

/// The name of the Secret with its password, in `default` and in `kube-system`.
pub const PULL_SECRET: &str = "registry";
/// What devices pull through.
pub const SLOW: Mode = Mode::Slow { bits_per_second: 64_000, round_trip: Duration::from_millis(100) };
/// What is new in each version. That takes some 12 s.
const NEW_BYTES: usize = 90_000;
const LOGIN: &str = "shop:sesame";
const HTPASSWD: &str = "shop:$2b$04$GkhFD24yYY8RsQq10sGileTEWcUhunqQkuG8hch.zj7CvR4.GXbLK";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Registry {
    pub link: Relay,
    api: Api,
    _process: Process,
}

impl Registry {
    pub async fn start(site: &Site) -> Self {
        assert!(which::which("docker-registry").is_ok(), "docker-registry is missing; install the package");
        let (cluster, address): (_, SocketAddr) = (&site.cluster, free_address());
        std::fs::write(cluster.path("htpasswd"), HTPASSWD).unwrap();
        let config = json!({
            "version": 0.1,
            "storage": { "filesystem": { "rootdirectory": cluster.path("registry") } },
            "http": { "addr": address, "relativeurls": true },
            "auth": { "htpasswd": { "realm": "shop", "path": cluster.path("htpasswd") } },
        });
        std::fs::write(cluster.path("registry.yaml"), config.to_string()).unwrap();
        let mut process = Process::spawn(
            cluster.command("docker-registry").args(["serve", "registry.yaml"]),
            cluster.path("registry.log"),
        );
        let auth = BASE64_STANDARD.encode(LOGIN);
        let api = Api::new(format!("http://{address}")).with_headers(&[("authorization", format!("Basic {auth}"))]);
        process.until("the registry serves", async || api.get("/v2/").await.code == 200).await;

        let data =
            json!({ ".dockerconfigjson": json!({ "auths": { REGISTRY.to_string(): { "auth": auth } } }).to_string() });
        let secret = json!({ "metadata": { "name": PULL_SECRET }, "type": "kubernetes.io/dockerconfigjson", "stringData": data });
        for namespace in ["default", "kube-system"] {
            site.admin.post(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await.ok();
        }
        let link = Relay::at(REGISTRY, address).await;
        link.set(SLOW);
        Self { link, api, _process: process }
    }

    /// Gives the name that a version has, or would have.
    pub fn name(version: &str) -> String {
        format!("{REGISTRY}/shop:{version}")
    }

    /// Pushes a version that adds a layer to an image which devices have, and gives its name.
    pub async fn push(&self, base: &[u8], version: &str) -> String {
        let ((base, settings), added) = (image::unpack(base), image::version_layer(version, NEW_BYTES));
        let config = image::configuration(&[&base, &added], settings).to_string();
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.upload("config.v1+json", config.into()).await,
            "layers": [self.upload("layer.v1.tar", base).await, self.upload("layer.v1.tar", added).await],
        });
        self.api
            .send(Method::PUT, &format!("/v2/shop/manifests/{version}"), MANIFEST, manifest.to_string())
            .await
            .expect(201);
        Self::name(version)
    }

    /// Gives the blob's descriptor.
    async fn upload(&self, kind: &str, blob: Vec<u8>) -> Value {
        let (digest, size) = (format!("sha256:{}", sha256_hex(&blob)), blob.len());
        let begun = self.api.send(Method::POST, "/v2/shop/blobs/uploads/", "", "").await;
        let path = format!("{}&digest={digest}", begun.header("location").unwrap());
        self.api.send(Method::PUT, &path, "application/octet-stream", blob).await.expect(201);
        json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": size })
    }
}
