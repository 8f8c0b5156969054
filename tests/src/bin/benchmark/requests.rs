//! The apiserver's own count of its requests.

use std::ops::Sub;

use holdfast_tests::api::{Api, sum_metric};

#[derive(Clone, Copy, Default)]
pub struct Requests {
    pub all: u64,
    pub reviews: u64,
    /// Of single `EdgeNode`s, or their status.
    pub statuses: u64,
    /// Renewals by nodes.
    pub leases: u64,
    /// Writes of replicas' Leases and rosters.
    pub rosters: u64,
    pub configmap_lists: u64,
}

impl Requests {
    pub async fn so_far(admin: &Api) -> Self {
        let text = admin.get("/metrics").await.expect(200);
        let count = |parts: &[&str]| sum_metric(&text, "apiserver_request_total", parts) as u64;
        Self {
            all: count(&[]),
            reviews: count(&[r#"resource="selfsubject"#]),
            statuses: ["GET", "PATCH"]
                .map(|verb| count(&[r#"resource="edgenodes""#, &format!("verb=\"{verb}\"")]))
                .iter()
                .sum(),
            leases: count(&[r#"resource="leases""#, r#"verb="PATCH""#]),
            rosters: count(&[r#"resource="leases""#, r#"verb="APPLY""#]),
            configmap_lists: count(&[r#"resource="configmaps""#, r#"verb="LIST""#]),
        }
    }
}

impl Sub for Requests {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            all: self.all - earlier.all,
            reviews: self.reviews - earlier.reviews,
            statuses: self.statuses - earlier.statuses,
            leases: self.leases - earlier.leases,
            rosters: self.rosters - earlier.rosters,
            configmap_lists: self.configmap_lists - earlier.configmap_lists,
        }
    }
}
