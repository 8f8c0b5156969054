//! How the harness finds its tools. The makers' downloads are tried against a local file server.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use holdfast_proto::sync::digest::sha256_hex;
use holdfast_tests::process::free_address;
use holdfast_tests::tools::{Finder, release};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

fn archive(path: &str, content: &[u8]) -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    archive.append_data(&mut header, path, content).unwrap();
    archive.into_inner().unwrap().finish().unwrap()
}

fn script(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// It looks only in `home`, and downloads only from `server`.
fn finder_in(home: &Path, server: SocketAddr) -> Finder {
    let [assets, bin, cache] = ["assets", "bin", "cache"].map(|name| home.join(name));
    let download_prefix = format!("http://{server}/");
    Finder { assets: Some(assets), path: bin.into(), cache, download_prefix, any_release: true }
}

#[tokio::test]
async fn a_download_is_kept_only_if_its_checksum_matches() {
    let files = Arc::new(Mutex::new(HashMap::<String, Vec<u8>>::new()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let home = tempfile::tempdir().unwrap();
    let finder = finder_in(home.path(), listener.local_addr().unwrap());
    let served = files.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = hyper::service::service_fn(|request| {
                let file = served.lock().get(&request.uri().path()[1..]).cloned();
                let response = http::Response::builder().status(if file.is_some() { 200 } else { 404 });
                std::future::ready(response.body(http_body_util::Full::<bytes::Bytes>::from(file.unwrap_or_default())))
            });
            let _ = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(socket), service)
                .await;
        }
    });

    for (name, file) in [
        ("kubectl", b"kubectl".to_vec()),
        ("etcd", archive("etcd-v3/etcd", b"etcd")),
        ("helm", archive("linux/helm", b"helm")),
        ("coredns", archive("coredns", b"coredns")),
    ] {
        let (release, sum) = (release(name), sha256_hex(&file));
        let named = format!("{sum}  {}\n", release.file.rsplit('/').next().unwrap());
        let checksums = HashMap::from([
            ("kubectl", sum),
            ("helm", named.clone()),
            ("coredns", named.clone()),
            ("etcd", format!("00  other.zip\n{named}")),
        ]);
        assert!(format!("{:#}", finder.find(name).await.unwrap_err()).contains("404"));
        files.lock().extend([
            (release.checksums, checksums[name].clone().into()),
            (release.file.clone(), b"tampered".to_vec()),
        ]);
        assert!(finder.find(name).await.unwrap_err().to_string().contains("checksum"));
        files.lock().insert(release.file, file);
        let found = finder.find(name).await.unwrap();
        assert_eq!(
            (fs::read_to_string(&found).unwrap(), found.metadata().unwrap().permissions().mode() & 0o111),
            (name.into(), 0o111)
        );
        files.lock().clear();
        assert_eq!(finder.find(name).await.unwrap(), found, "it is cached");
    }
}

#[tokio::test]
async fn tools_are_found_in_order() {
    let home = tempfile::tempdir().unwrap();
    let finder = finder_in(home.path(), free_address());
    let [assets, bin] = ["assets", "bin"].map(|name| home.path().join(name));
    script(&bin.join("mamba"), r#"/bin/mkdir -p "$7/bin" && : > "$7/bin/kube-apiserver""#);
    assert!(finder.find("kube-apiserver").await.unwrap().ends_with("conda/bin/kube-apiserver"));
    for directory in [bin, assets] {
        script(&directory.join("kube-apiserver"), "");
        assert_eq!(finder.find("kube-apiserver").await.unwrap(), directory.join("kube-apiserver"));
    }
}
