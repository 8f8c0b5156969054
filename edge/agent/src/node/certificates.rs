//! The edge's own CA, for its TLS listener. The edge makes and repairs these files whenever it starts.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use holdfast_common::tls::{self, ANY_TIME, Authority};
use holdfast_proto::sync::digest::sha256_hex;
use parking_lot::Mutex;
use rcgen::{ExtendedKeyUsagePurpose, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsConnector;

use crate::data_dir::{DataDir, KUBELET_PEM, LOCAL_CA_KEY};

/// The file in the data directory that has the CA's certificate.
pub const CA: &str = "local-ca.crt";
const HOSTS: [&str; 5] =
    ["localhost", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];

/// The TLS listener's certificate. It is made anew once the cluster IPs of `default/kubernetes` are known.
pub struct ServerCertificate {
    ca: Arc<Authority>,
    pub address: SocketAddr,
    cluster_domain: String,
    /// With the cluster IPs that it has.
    current: Mutex<(Vec<IpAddr>, Arc<CertifiedKey>)>,
}

impl ServerCertificate {
    fn new(ca: Arc<Authority>, address: SocketAddr, cluster_domain: &str) -> anyhow::Result<Self> {
        let current = Mutex::new((Vec::new(), issue_for_server(&ca, &[address.ip()], cluster_domain)?));
        Ok(Self { ca, address, cluster_domain: cluster_domain.into(), current })
    }

    /// Makes the certificate anew, unless it has just these cluster IPs. After a failure the old one stays.
    pub fn cover(&self, cluster_ips: &[IpAddr]) {
        let mut current = self.current.lock();
        if current.0 != cluster_ips {
            match issue_for_server(&self.ca, &[&[self.address.ip()], cluster_ips].concat(), &self.cluster_domain) {
                Ok(certificate) => *current = (cluster_ips.into(), certificate),
                Err(error) => tracing::error!(%error, "cannot make a certificate for kubernetes.default.svc"),
            }
        }
    }
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.lock().1.clone())
    }
}

impl std::fmt::Debug for ServerCertificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the certificate for {}", self.address)
    }
}

fn issue_for_server(ca: &Authority, addresses: &[IpAddr], cluster_domain: &str) -> anyhow::Result<Arc<CertifiedKey>> {
    let mut hosts = BTreeSet::from(HOSTS.map(String::from));
    hosts.insert(format!("kubernetes.default.svc.{cluster_domain}"));
    hosts.extend(addresses.iter().map(IpAddr::to_string));
    let (key, certificate) = issue(ca, "holdfast-edge", &Vec::from_iter(hosts), ExtendedKeyUsagePurpose::ServerAuth)?;
    Ok(CertifiedKey::from_der(vec![certificate.into()], tls::private_key(&key), &tls::provider())?.into())
}

/// The edge's CA, and what the TLS listener needs.
pub struct Certificates {
    pub ca: Arc<Authority>,
    /// Asks for a client certificate. The kubelet's is the only one that it accepts.
    pub server: ServerConfig,
    pub certificate: Arc<ServerCertificate>,
}

impl Certificates {
    /// Makes or repairs the files of the CA and the kubelet, and issues the listener's certificate.
    pub fn ensure(data: &DataDir, address: SocketAddr, cluster_domain: &str) -> anyhow::Result<Self> {
        let ca = Arc::new(authority(data)?);
        if data.read(CA)?.as_deref() != Some(ca.certificate_pem.as_bytes()) {
            data.write(CA, ca.certificate_pem.as_bytes())?;
        }
        let mut roots = RootCertStore::empty();
        roots.add(ca.certificate.clone())?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider());
        let clients = clients.allow_unauthenticated().build()?;
        if data.read(KUBELET_PEM)?.is_none_or(|pem| check_client(&pem, &*clients).is_err()) {
            let (key, certificate) = issue(&ca, "kubelet", &[], ExtendedKeyUsagePurpose::ClientAuth)?;
            data.write_volatile(KUBELET_PEM, (key.serialize_pem() + &certificate.pem()).as_bytes())?;
        }

        let certificate = Arc::new(ServerCertificate::new(ca.clone(), address, cluster_domain)?);
        let server = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(certificate.clone());
        Ok(Self { ca, server, certificate })
    }
}

/// How the edge shows itself to the kubelet, and as whom. Its key is in memory only.
pub struct Client {
    /// It is random, so no user of the cluster has it.
    pub user: String,
    /// It takes any certificate, since a kubelet makes its own.
    pub tls: TlsConnector,
}

impl Client {
    /// Makes a client with a new user and a certificate for that.
    pub fn new(ca: &Authority) -> anyhow::Result<Self> {
        let user = format!("holdfast-edge:{:.32}", sha256_hex(tls::generate_key()?.public_key_raw()));
        let (key, certificate) = issue(ca, &user, &[], ExtendedKeyUsagePurpose::ClientAuth)?;
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(tls::any_server())
            .with_client_auth_cert(vec![certificate.into()], tls::private_key(&key))?;
        Ok(Self { user, tls: Arc::new(config).into() })
    }
}

fn authority(data: &DataDir) -> anyhow::Result<Authority> {
    if let Some(pem) = data.read_secret(LOCAL_CA_KEY)? {
        let pem = String::from_utf8_lossy(&pem);
        let (key, certificate) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap_or_default());
        if let Ok(ca) = Authority::from_pem(certificate, key) {
            return Ok(ca);
        }
        tracing::warn!("{LOCAL_CA_KEY} is damaged and is made anew; restart the kubelet if it runs");
    }
    let ca = Authority::generate("holdfast local CA")?;
    data.write_secret(LOCAL_CA_KEY, (ca.issuer.key().serialize_pem() + &ca.certificate_pem).as_bytes())?;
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

/// Gives a TLS configuration with the kubelet's certificate. It is for a client of the TLS listener on the same device,
/// which root may be.
pub fn as_kubelet(data_dir: &Path) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(data_dir.join(CA))?)?;
    let pem = std::fs::read(data_dir.join(KUBELET_PEM))?;
    let config = ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions()?;
    let (certificate, key) = (CertificateDer::from_pem_slice(&pem)?, PrivateKeyDer::from_pem_slice(&pem)?);
    Ok(config.with_root_certificates(roots).with_client_auth_cert(vec![certificate], key)?)
}

/// Gives the text of the kubelet's kubeconfig. It names the files and does not hold them, so it stays right when they
/// are repaired.
pub fn kubeconfig(data_dir: &Path, address: SocketAddr) -> anyhow::Result<String> {
    let directory = std::path::absolute(data_dir)?;
    let (ca, kubelet) =
        (serde_json::to_string(&directory.join(CA))?, serde_json::to_string(&directory.join(KUBELET_PEM))?);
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
