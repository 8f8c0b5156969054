//! Whether an image is on the device. The edge has no access to the runtime, so it goes by what the kubelet says.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::node::needs::at;
use crate::node::progress::Container;

/// By default a kubelet lists so many images, and so many names of each.
const MAX_LISTED: usize = 50;
const MAX_NAMES: usize = 5;
/// The kubelet lists its images every 30 s, and reports them with its next status.
const LIST_LAG: i64 = 60;
const PULL_FAILURES: [&str; 4] = ["ErrImageNeverPull", "ErrImagePull", "ImagePullBackOff", "InvalidImageName"];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Images {
    names: BTreeSet<String>,
    /// What it does not name is not there.
    is_complete: bool,
}

/// With its registry, and with its digest or else its tag.
fn full_name(image: &str) -> String {
    let (tagged, digest) = image.split_once('@').map_or((image, None), |(tagged, digest)| (tagged, Some(digest)));
    let (name, tag) = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((tagged, "latest"));
    let (registry, path) = match name.split_once('/') {
        Some(("index.docker.io", path)) => ("docker.io", path),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", name),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    let version = digest.map_or(format!(":{tag}"), |digest| format!("@{digest}"));
    format!("{registry}/{library}{path}{version}")
}

impl Images {
    /// `node` is a Node, or a patch of one.
    pub fn of(node: &Value) -> Self {
        let listed = at(node, "status.images");
        let is_cut = listed.len() >= MAX_LISTED || listed.iter().any(|image| at(image, "names").len() >= MAX_NAMES);
        let names: BTreeSet<_> =
            at(node, "status.images.names").into_iter().filter_map(Value::as_str).map(full_name).collect();
        Self { is_complete: !names.is_empty() && !is_cut, names }
    }

    /// `container` is the one that is to run it, and `now` is Unix time.
    pub fn has(&self, image: &str, container: Option<&Container>, now: i64) -> bool {
        let has_run = |it: &&Container| it.has_had_image && !PULL_FAILURES.contains(&it.reason.as_str());
        let is_too_new = |it: &Container| it.started_at.is_some_and(|at| (at..at + LIST_LAG).contains(&now));
        self.names.contains(&full_name(image))
            || container.filter(has_run).is_some_and(|it| !self.is_complete || is_too_new(it))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::progress::Progress;

    #[test]
    fn a_name_is_completed_as_a_runtime_does() {
        for (short, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("coredns/coredns:1", "docker.io/coredns/coredns:1"),
            ("localhost/a", "localhost/a:latest"),
            ("example.com:5000/a/b", "example.com:5000/a/b:latest"),
            ("example.com/a:1@sha256:ab", "example.com/a@sha256:ab"),
        ] {
            assert_eq!([full_name(short), full_name(full)], [full; 2]);
        }
    }

    #[test]
    fn a_container_that_runs_vouches_for_its_image_unless_the_list_knows_better() {
        let status = json!({ "name": "a", "imageID": "sha256:1", "state": { "running": { "startedAt": "1970-01-01T00:00:00Z" } } });
        let progress = Progress::default().patched(&json!({ "containerStatuses": [status] }));
        let listing =
            |count| Images::of(&json!({ "status": { "images": vec![json!({ "names": ["other"] }); count] } }));
        let has = |count, now| listing(count).has("mine", progress.container("a"), now);
        assert_eq!([has(0, 99), has(MAX_LISTED, 99), has(1, 10), has(1, 99)], [true, true, true, false]);
        assert!(listing(1).has("other", None, 0) && !listing(0).has("mine", None, 0));
    }
}
