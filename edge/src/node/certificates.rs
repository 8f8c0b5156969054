//! The edge's own CA, for its TLS listener. The edge makes and repairs these files whenever it starts.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use holdfast_common::tls::{self, ANY_TIME, Authority};
use rcgen::{ExtendedKeyUsagePurpose, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::CertifiedKey;
use rustls::{RootCertStore, ServerConfig};

use crate::data_dir::DataDir;

/// The CA's key and its certificate. They share a file, so that a power cut cannot part them.
const AUTHORITY: &str = "local-ca.key";
const CA: &str = "local-ca.crt";
/// The kubelet's key and its certificate.
const KUBELET: &str = "kubelet.pem";
const HOSTS: [&str; 5] =
    ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];

pub struct Certificates {
    pub ca_pem: String,
    /// Asks for a client certificate. The kubelet's is the only one that it accepts.
    pub server: ServerConfig,
}

impl Certificates {
    pub fn ensure(data: &DataDir, address: IpAddr) -> anyhow::Result<Self> {
        let ca = authority(data)?;
        if data.read(CA)?.as_deref() != Some(ca.certificate_pem.as_bytes()) {
            data.write(CA, ca.certificate_pem.as_bytes())?;
        }
        let mut roots = RootCertStore::empty();
        roots.add(ca.certificate.clone())?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider());
        let clients = clients.allow_unauthenticated().build()?;
        if data.read(KUBELET)?.is_none_or(|pem| check_client(&pem, &*clients).is_err()) {
            let (key, certificate) = issue(&ca, "kubelet", &[], ExtendedKeyUsagePurpose::ClientAuth)?;
            data.write(KUBELET, (key.serialize_pem() + &certificate.pem()).as_bytes())?;
        }

        let hosts: Vec<_> = HOSTS.map(String::from).into_iter().chain([address.to_string()]).collect();
        let (key, certificate) = issue(&ca, "holdfast-edge", &hosts, ExtendedKeyUsagePurpose::ServerAuth)?;
        let server = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.into()], tls::private_key(&key))?;
        Ok(Self { ca_pem: ca.certificate_pem, server })
    }
}

fn authority(data: &DataDir) -> anyhow::Result<Authority> {
    if let Some(pem) = data.read(AUTHORITY)? {
        let pem = String::from_utf8_lossy(&pem);
        let (key, certificate) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap_or_default());
        if let Ok(ca) = Authority::from_pem(certificate, key) {
            return Ok(ca);
        }
        tracing::warn!("{AUTHORITY} is damaged and is made anew; restart the kubelet if it runs");
    }
    let ca = Authority::generate("holdfast local CA")?;
    data.write(AUTHORITY, (ca.issuer.key().serialize_pem() + &ca.certificate_pem).as_bytes())?;
    Ok(ca)
}

fn issue(
    ca: &Authority,
    name: &str,
    hosts: &[String],
    usage: ExtendedKeyUsagePurpose,
) -> Result<(KeyPair, rcgen::Certificate), rcgen::Error> {
    let (key, mut params) = (tls::generate_key()?, tls::params(name, hosts)?);
    params.extended_key_usages = vec![usage];
    // Python's clients insist on it.
    params.use_authority_key_identifier_extension = true;
    let certificate = params.signed_by(&key, &ca.issuer)?;
    Ok((key, certificate))
}

fn check_client(pem: &[u8], clients: &dyn ClientCertVerifier) -> anyhow::Result<()> {
    let certificate = CertificateDer::from_pem_slice(pem)?;
    clients.verify_client_cert(&certificate, &[], ANY_TIME)?;
    CertifiedKey::from_der(vec![certificate], PrivateKeyDer::from_pem_slice(pem)?, &tls::provider())?;
    Ok(())
}

/// It names the files and does not hold them, so it stays right when they are repaired.
pub fn kubeconfig(data_dir: &Path, address: SocketAddr) -> anyhow::Result<String> {
    let directory = std::path::absolute(data_dir)?;
    let (ca, kubelet) = (serde_json::to_string(&directory.join(CA))?, serde_json::to_string(&directory.join(KUBELET))?);
    Ok(format!(
        "apiVersion: v1
kind: Config
clusters:
  - name: holdfast
    cluster:
      server: https://{address}
      certificate-authority: {ca}
users:
  - name: kubelet
    user:
      client-certificate: {kubelet}
      client-key: {kubelet}
contexts:
  - name: holdfast
    context:
      cluster: holdfast
      user: kubelet
current-context: holdfast
"
    ))
}
