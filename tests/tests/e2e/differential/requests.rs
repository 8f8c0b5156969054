//! The requests: a table, and a seeded generator.

use fastrand::Rng;
use holdfast_proto::api::selectable::TABLE;
use holdfast_proto::wire::AGGREGATED_DISCOVERY;

use super::fixtures::{NAMES, NAMESPACES, RESOURCES};

const JSON: &str = "application/json";
const PROTOBUF_FIRST: &str = "application/vnd.kubernetes.protobuf, application/json";
const KUBECTL: &str =
    "application/json;as=Table;v=v1;g=meta.k8s.io,application/json;as=Table;v=v1beta1;g=meta.k8s.io,application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";
const FIELD_VALUES: [&str; 22] = [
    "",
    "one",
    "two",
    "0",
    "1",
    "true",
    "false",
    "None",
    "Never",
    "Running",
    "Pending",
    "Terminating",
    "127.0.0.9",
    "Opaque",
    "ClusterIP",
    "ExternalName",
    "example.com/one",
    "default-scheduler",
    "Pod",
    "v1",
    "a",
    "Warning",
];

#[derive(Debug, Clone)]
pub struct Request {
    pub target: String,
    pub accept: String,
    /// An edge that holds every resource of the fixtures still cannot answer it offline.
    pub needs_link: bool,
}

impl Request {
    /// Whether its answer moves on by itself: a Table has ages, and a version that is too large is told the current one.
    pub fn depends_on_time(&self) -> bool {
        self.accept.contains("as=Table") || self.target.ends_with("resourceVersion=9999999")
    }
}

fn request(target: impl Into<String>, accept: &str) -> Request {
    Request { target: target.into(), accept: accept.into(), needs_link: false }
}

fn online_only(target: impl Into<String>) -> Request {
    Request { needs_link: true, ..request(target, JSON) }
}

fn query(pairs: &[(&str, String)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// `from` is a version since which the offline edge has followed everything.
pub fn table(from: u64) -> Vec<Request> {
    let mut requests = Vec::new();
    let discovery = "/version /version/ /api /api/ /api/v1 /apis /apis/apps /apis/apps/v1 /apis/stable.example.com /apis/stable.example.com/v2";
    let nowhere = "/api/v2 /apis/apps/v9 /apis/none /apis/none/v1 /apis/stable.example.com/v9 /api/v1/none /apis/apps/v1/none /apis/none/v1/none \
                   /apis/stable.example.com/v1/none /api/v1/namespaces/a/nodes /api/v1/namespaces/a/nodes/one /api/v1/configmaps/one \
                   /apis/stable.example.com/v1/crontabs/one /apis/stable.example.com/v1/namespaces/a/flock";
    let odd = "/healthz /livez /readyz /api/v1/pods/ /api/v1/namespaces/a/ /api/v1/namespaces/none/pods /api/v1/namespaces/a/pods/a%25b \
               /api/v1/namespaces/a/pods/%6fne /apis/rbac.authorization.k8s.io/v1/clusterroles/system:node /api/v1/namespaces/a/pods/%C3%A9";
    requests.extend(
        [discovery, nowhere, odd].iter().flat_map(|paths| paths.split_whitespace()).map(|path| request(path, JSON)),
    );
    for path in ["/api", "/apis", "/apis/apps/v1"] {
        requests.extend(
            [&format!("{AGGREGATED_DISCOVERY},{JSON}"), PROTOBUF_FIRST, "*/*", "text/html"]
                .map(|accept| request(path, accept)),
        );
    }
    let forwarded = "/api/v1/namespaces/a/pods/one/status /apis/apps/v1/namespaces/a/deployments/one/scale /api/v1/namespaces/a/events \
                     /apis/coordination.k8s.io/v1/namespaces/a/leases /api/v1/persistentvolumes /api/v1/pods?fieldSelector=none=1 \
                     /api/v1/nodes?fieldSelector=metadata.namespace= /apis/stable.example.com/v1/flock?fieldSelector=metadata.namespace= \
                     /apis/stable.example.com/v1/crontabs?fieldSelector=spec.of=one /apis/apps/v1/deployments?fieldSelector=status.replicas=0 \
                     /api/v1/pods?resourceVersion=9999999 /api/v1/nodes/one?resourceVersion=9999999 /none";
    requests.extend(forwarded.split_whitespace().map(online_only));

    let options = format!(
        "limit=x limit= limit=-1 limit=0 limit=2&limit=x timeoutSeconds=x resourceVersion=x resourceVersion=-1 resourceVersion=0&limit=1 \
         resourceVersionMatch=Exact resourceVersionMatch=x&resourceVersion=1 resourceVersionMatch=Exact&resourceVersion=0 \
         resourceVersionMatch=Exact&resourceVersion={from} resourceVersion={from}&limit=2 resourceVersionMatch=NotOlderThan&resourceVersion=2&limit=2 \
         continue=x continue=e30 continue=x&resourceVersion=5&resourceVersionMatch=NotOlderThan sendInitialEvents=true watch=0 watch=FALSE \
         watch=1&sendInitialEvents=true watch=&resourceVersionMatch=NotOlderThan watch=1&sendInitialEvents=0&resourceVersionMatch=Exact&continue=a \
         watch=1&resourceVersion=x watch=1&timeoutSeconds=1&resourceVersion={from}&allowWatchBookmarks=1 labelSelector=a=%zz labelSelector=a;b \
         fieldSelector=a fieldSelector=metadata.name=a=b unknown=1 pretty=true \
         fieldSelector=metadata.name=a%5Cb fieldSelector=,metadata.name==one, fieldSelector=metadata.name=one,metadata.name=two \
         fieldSelector=metadata.name="
    );
    let accepts = [
        KUBECTL,
        METADATA,
        METADATA_LIST,
        PROTOBUF_FIRST,
        "",
        "application/*",
        "application/yaml",
        "text/html",
        "text/html,*/*;q=0.1",
    ];
    let odd_accepts = [
        "application/json;as=Table;v=v1beta1;g=meta.k8s.io",
        "application/json;as=Table;v=v9;g=meta.k8s.io",
        "application/json;as=Table",
    ];
    for path in ["/api/v1/namespaces/a/configmaps", "/apis/stable.example.com/v2/namespaces/a/crontabs"] {
        requests.extend(options.split_whitespace().map(|options| request(format!("{path}?{options}"), JSON)));
        for rest in [
            "",
            "/one",
            "?labelSelector=none",
            "?includeObject=None",
            "/one?includeObject=Object",
            "/one?resourceVersion=x&watch=1",
        ] {
            requests.extend(accepts.iter().chain(&odd_accepts).map(|accept| request(format!("{path}{rest}"), accept)));
        }
        requests.push(request(format!("{path}?includeObject=x"), KUBECTL));
    }
    for path in [
        "/api/v1/watch/nodes",
        "/api/v1/watch/namespaces/a/pods/one",
        "/api/v1/watch/namespaces/a",
        "/apis/stable.example.com/v1/watch/crontabs",
    ] {
        requests.push(request(format!("{path}?timeoutSeconds=1&resourceVersion=0"), JSON));
    }

    let streaming =
        "watch=1&timeoutSeconds=4&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=1";
    for path in ["/api/v1/namespaces/a/configmaps", "/apis/stable.example.com/v2/crontabs"] {
        for rest in ["", "&resourceVersion=0", "&labelSelector=none"] {
            requests.extend([JSON, METADATA].map(|accept| request(format!("{path}?{streaming}{rest}"), accept)));
        }
    }
    requests
        .push(request(format!("/apis/apps/v1/daemonsets?watch=1&timeoutSeconds=1&resourceVersion={from}"), METADATA));
    for &(group, version, plural, fields) in TABLE {
        let prefix = holdfast_proto::api::scope::Resource::new(group, version, plural).prefix();
        let followed = if plural == "events" { ",involvedObject.name=one" } else { "" };
        for field in fields {
            let target = |value| {
                format!(
                    "{prefix}/{plural}?{}",
                    query(&[("fieldSelector", format!("{}={value}{followed}", field.name))])
                )
            };
            requests.extend(FIELD_VALUES.map(|value| request(target(value), JSON)));
        }
    }
    requests
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn label_selector(random: &mut Rng) -> String {
    if random.u8(..4) == 0 {
        let pieces = [
            "a",
            "b",
            "1",
            "=",
            "!",
            "!=",
            "==",
            "(",
            ")",
            ",",
            ",",
            " ",
            " in ",
            " notin ",
            "<",
            ">",
            "/",
            "-",
            "é",
            "a in (",
            "b notin (1,",
        ];
        return (0..random.usize(1..6)).map(|_| pick(random, &pieces)).collect();
    }
    let requirement = |random: &mut Rng| {
        let (key, value) =
            (pick(random, &["a", "a", "b", "in", "example.com/c"]), pick(random, &["1", "2", "", "x", "10", "notin"]));
        let form = pick(
            random,
            &[
                "K",
                "!K",
                "K=V",
                "K==V",
                " K != V ",
                "K in (V)",
                "K in (V,2)",
                "K notin (1, V)",
                "K>1",
                "K<V",
                "K in (V,,)",
            ],
        );
        form.replace('K', key).replace('V', value)
    };
    (0..random.usize(1..3)).map(|_| requirement(random)).collect::<Vec<_>>().join(",")
}

fn field_selector(random: &mut Rng, plural: &str, namespaced: bool) -> String {
    let mut fields = vec!["metadata.name"];
    fields.extend(namespaced.then_some("metadata.namespace"));
    fields.extend(TABLE.iter().filter(|row| row.2 == plural).flat_map(|row| row.3).map(|field| field.name));
    let term = |random: &mut Rng| {
        [pick(random, &fields), pick(random, &["=", "==", "!=", "!="]), pick(random, &FIELD_VALUES)].concat()
    };
    (0..random.usize(1..3)).map(|_| term(random)).collect::<Vec<_>>().join(",")
}

pub fn generate(random: &mut Rng, from: u64) -> Request {
    let (prefix, plural, namespaced) = RESOURCES[random.usize(..RESOURCES.len())];
    let kind = random.u8(..10);
    let (is_get, is_watch) = (kind < 2, kind == 2);
    let mut path = match namespaced && (is_get || random.bool()) {
        true => format!("{prefix}/namespaces/{}/{plural}", pick(random, &NAMESPACES)),
        false => format!("{prefix}/{plural}"),
    };
    let mut pairs = Vec::new();
    if is_get {
        path = format!("{path}/{}", pick(random, &[&NAMES[..], &["absent", "a"]].concat()));
    } else {
        pairs.extend(random.bool().then(|| ("labelSelector", label_selector(random))));
        pairs.extend((random.u8(..3) == 0).then(|| ("fieldSelector", field_selector(random, plural, namespaced))));
    }
    if is_watch {
        let version = if random.bool() { from } else { 0 };
        pairs.extend([
            ("watch", "true".into()),
            ("timeoutSeconds", "1".into()),
            ("resourceVersion", version.to_string()),
        ]);
    } else {
        pairs.extend((!is_get && random.u8(..3) == 0).then(|| ("limit", random.u8(1..7).to_string())));
        match random.u8(..6) {
            0 => pairs.push(("resourceVersion", "0".into())),
            1 => pairs.extend([("resourceVersion", from.to_string()), ("resourceVersionMatch", "NotOlderThan".into())]),
            _ => {}
        }
    }
    let metadata = if is_get || is_watch { METADATA } else { METADATA_LIST };
    let accept = pick(random, &[JSON, JSON, JSON, KUBECTL, KUBECTL, metadata]);
    pairs.extend(
        (accept == KUBECTL && random.bool())
            .then(|| ("includeObject", pick(random, &["None", "Object", "Metadata"]).into())),
    );
    request(format!("{path}?{}", query(&pairs)), accept)
}
