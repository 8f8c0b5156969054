//! TLS for the link. Trust rests on keys alone: host names and dates are not compared.

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::sync::digest::{sha256, sha256_hex};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ParsedCertificate};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};

/// A moment at which every certificate that Holdfast makes is valid.
pub const ANY_TIME: UnixTime = UnixTime::since_unix_epoch(Duration::from_secs(1_700_000_000));

/// What a handshake fails with if the hub's CA is not the pinned one.
pub const WRONG_CA: Error = Error::InvalidCertificate(CertificateError::UnknownIssuer);

/// Gives the cryptography for TLS, which is ring's.
#[expect(deprecated, reason = "a post-quantum key exchange would add 2 KB to each connection of a metered link")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// Makes `provider` the default, for libraries that build their own TLS configuration.
pub fn install_provider() {
    let _ = (*provider()).clone().install_default();
}

/// Gives the parameters of a certificate that is valid whatever a clock says.
pub fn params(common_name: &str, hosts: &[String]) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = rcgen::date_time_ymd(9999, 1, 1);
    Ok(params)
}

/// Makes a P-256 key. rcgen's default is P-384, whose handshakes cost a hub many times as much.
pub fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Gives a key in the form that rustls takes.
pub fn private_key(key: &KeyPair) -> PrivateKeyDer<'static> {
    PrivateKeyDer::Pkcs8(key.serialize_der().into())
}

/// A certificate authority.
pub struct Authority {
    pub certificate_pem: String,
    pub certificate: CertificateDer<'static>,
    pub issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes a new authority, with a self-signed certificate.
    pub fn generate(name: &str) -> anyhow::Result<Self> {
        let key = generate_key()?;
        let mut params = params(name, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self::from_pem(&params.self_signed(&key)?.pem(), &key.serialize_pem())
    }

    /// Reads an authority, and checks that the key is the certificate's.
    pub fn from_pem(certificate_pem: &str, key_pem: &str) -> anyhow::Result<Self> {
        let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
        let key = KeyPair::from_pem(key_pem)?;
        let public_key = sha256_hex(&rcgen::PublicKeyData::subject_public_key_info(&key));
        anyhow::ensure!(key_hash(&certificate)? == public_key, "the key is not the certificate's");
        let issuer = Issuer::from_ca_cert_der(&certificate, key)?;
        Ok(Self { certificate_pem: certificate_pem.into(), certificate, issuer })
    }
}

/// Names the key that a certificate holds.
pub fn key_hash(certificate: &CertificateDer<'_>) -> Result<String, Error> {
    Ok(sha256_hex(&ParsedCertificate::try_from(certificate)?.subject_public_key_info()))
}

/// Makes the hub's TLS configuration. Any client that proves some key gets through; the hub then looks that key up.
pub fn hub_config(ca: &Authority) -> anyhow::Result<ServerConfig> {
    let key = generate_key()?;
    let certificate = params("holdfast hub", &["holdfast".into()])?.signed_by(&key, &ca.issuer)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(AnyKey { provider: provider(), is_mandatory: true }))
        .with_single_cert(vec![certificate.into(), ca.certificate.clone()], private_key(&key))?;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// Lets a client in with any certificate whose key it holds, or with none. Whether that means anything is judged later.
pub fn any_client() -> Arc<dyn ClientCertVerifier> {
    Arc::new(AnyKey { provider: provider(), is_mandatory: false })
}

/// Gives a verifier that takes any certificate, for a server on loopback that makes its own.
pub fn any_server() -> Arc<dyn ServerCertVerifier> {
    Arc::new(AnyKey { provider: provider(), is_mandatory: true })
}

/// Makes the edge's TLS configuration. It trusts the CA whose certificate has the SHA-256 `ca_hash`, and no other.
pub fn edge_config(key: &KeyPair, ca_hash: [u8; 32]) -> anyhow::Result<ClientConfig> {
    let certificate = params("holdfast edge", &[])?.self_signed(key)?;
    // Given the choice, a hub takes P-384, which makes a handshake cost several times as much.
    let x25519 = CryptoProvider { kx_groups: vec![ring::kx_group::X25519], ..(*provider()).clone() };
    let mut config = ClientConfig::builder_with_provider(x25519.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedCa { ca_hash, provider: provider() }))
        .with_client_auth_cert(vec![certificate.into()], private_key(key))?;
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

/// The part that both verifiers share: the peer must hold the key of its certificate.
macro_rules! verify_signatures {
    () => {
        /// The link never gets here, but a kubelet or a scraper may.
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.provider.signature_verification_algorithms.supported_schemes()
        }
    };
}

#[derive(Debug)]
struct PinnedCa {
    ca_hash: [u8; 32],
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain.last().filter(|ca| sha256(ca) == self.ca_hash).ok_or(WRONG_CA)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&leaf.try_into()?, &roots, &[], ANY_TIME, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

#[derive(Debug)]
struct AnyKey {
    provider: Arc<CryptoProvider>,
    is_mandatory: bool,
}

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for AnyKey {
    fn client_auth_mandatory(&self) -> bool {
        self.is_mandatory
    }
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}
