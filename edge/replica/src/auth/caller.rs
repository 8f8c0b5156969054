//! Whom a request acts as.

use holdfast_proto::api::status::Status;
use holdfast_proto::wire::Credential;

/// How a client has come in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Door {
    Plain,
    Tls,
    /// Over TLS, with a client certificate. The edge's CA has issued only one: the kubelet's.
    Certified,
}

impl Door {
    /// Gives the credential of a request that brings no token, or the 401 for it.
    pub fn credential(self) -> Result<Credential, Status> {
        match self {
            Door::Plain => Ok(Credential::EDGE),
            Door::Certified => Ok(Credential::KUBELET),
            Door::Tls => Err(Status::unauthorized()),
        }
    }
}

/// All that RBAC can tell of a token's owner. Tokens with the same account share their grants.
pub struct Account {
    pub username: String,
    pub uid: String,
    pub groups: Vec<String>,
}

impl Account {
    /// Gives the name by which tokens and grants know it. This is part of the store's format, and is only ever
    /// compared.
    pub fn key(mut self) -> String {
        self.groups.sort();
        serde_json::json!([self.username, self.uid, self.groups]).to_string()
    }
}

/// An account by its [`Account::key`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountKey(pub(super) String);

impl AccountKey {
    /// Gives the key as it is stored.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace of a service account. `None` for any other user.
    fn namespace(&self) -> Option<&str> {
        self.0.strip_prefix(r#"["system:serviceaccount:"#)?.split(':').next()
    }
}

/// Whom a request acts as.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    Edge,
    Kubelet,
    /// The owner of a bearer token.
    Account(AccountKey),
}

impl Caller {
    /// Gives the credential that it acts with, unless that is a token.
    pub(crate) fn own_credential(&self) -> Option<Credential> {
        match self {
            Self::Edge => Some(Credential::EDGE),
            Self::Kubelet => Some(Credential::KUBELET),
            Self::Account(_) => None,
        }
    }

    /// Gives its namespace, if it is a service account.
    pub fn home(&self) -> Option<&str> {
        let Self::Account(key) = self else { return None };
        key.namespace()
    }

    /// Gives its name as a stored grant has it.
    pub fn stored_name(&self) -> String {
        match self {
            Self::Edge => "edge".into(),
            Self::Kubelet => "kubelet".into(),
            Self::Account(account) => format!("account {}", account.as_str()),
        }
    }

    /// Gives the caller that a `stored_name` stands for.
    pub fn from_stored_name(name: &str) -> Self {
        match name {
            "edge" => Self::Edge,
            "kubelet" => Self::Kubelet,
            other => Self::Account(AccountKey(other.trim_start_matches("account ").into())),
        }
    }
}
