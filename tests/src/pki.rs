//! Certificates of a cluster: for clients of its apiserver and its kubelets, and for a kubelet that it verifies.

use std::fs;
use std::path::Path;

use holdfast_common::tls::{self, Authority};
use rcgen::DnType;

/// With these an apiserver knows clients by certificate, and has one for kubelets.
pub const APISERVER_FLAGS: [&str; 3] =
    ["--client-ca-file=ca.crt", "--kubelet-client-certificate=apiserver.pem", "--kubelet-client-key=apiserver.pem"];

pub struct Pki(Authority);

impl Pki {
    pub fn new() -> Self {
        Self(Authority::generate("cluster").unwrap())
    }

    /// Writes the files that [`APISERVER_FLAGS`] name.
    pub fn write_for_apiserver(&self, directory: &Path) {
        fs::write(directory.join("ca.crt"), &self.0.certificate_pem).unwrap();
        fs::write(directory.join("apiserver.pem"), self.client("apiserver", "system:masters")).unwrap();
    }

    /// A key and its certificate.
    pub fn client(&self, user: &str, group: &str) -> String {
        let (key, mut params) = (tls::generate_key().unwrap(), tls::params(user, &[]).unwrap());
        params.distinguished_name.push(DnType::OrganizationName, group);
        key.serialize_pem() + &params.signed_by(&key, &self.0.issuer).unwrap().pem()
    }

    /// As a TLS Secret is mounted.
    pub fn write_for_server(&self, directory: &Path, host: &str) {
        let key = tls::generate_key().unwrap();
        let certificate = tls::params("server", &[host.into()]).unwrap().signed_by(&key, &self.0.issuer).unwrap();
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join("tls.key"), key.serialize_pem()).unwrap();
        fs::write(directory.join("tls.crt"), certificate.pem()).unwrap();
    }
}

impl Default for Pki {
    fn default() -> Self {
        Self::new()
    }
}
