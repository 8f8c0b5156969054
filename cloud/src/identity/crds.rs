//! Checks the chart's CRDs against the types that they are made from. With `HOLDFAST_GENERATE=1` it writes them.

use std::path::Path;

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::edge_node::EdgeNode;
use super::fleet::FleetToken;

const HEADER: &str = "# Made from cloud/src/identity by `HOLDFAST_GENERATE=1 cargo test --lib crds`. Do not edit it.\n";

/// Takes out what only says how the hub reads a missing field. The apiserver would store those defaults and nulls.
fn remove_defaults(schema: &mut Value) {
    if let Value::Object(members) = schema {
        members.retain(|name, _| name != "default" && name != "nullable");
        members.values_mut().for_each(remove_defaults);
    }
}

fn spec_of<T: CustomResourceExt>() -> Value {
    let mut spec = json!(T::crd().spec);
    remove_defaults(&mut spec["versions"][0]);
    spec
}

#[test]
fn the_charts_crds_are_those_of_the_types() {
    let mut edge_node = spec_of::<EdgeNode>();
    // One without a spec has always been valid. The apiserver gives it an empty one, also when it reads an old object.
    let schema = &mut edge_node["versions"][0]["schema"]["openAPIV3Schema"];
    schema.as_object_mut().unwrap().remove("required");
    schema["properties"]["spec"]["default"] = json!({});

    for (plural, spec) in [("edgenodes", edge_node), ("fleettokens", spec_of::<FleetToken>())] {
        let file = format!("../deploy/helm/holdfast/crd-specs/{plural}.holdfast.io.yaml");
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
        if std::env::var_os("HOLDFAST_GENERATE").is_some() {
            std::fs::write(&path, format!("{HEADER}{}", serde_saphyr::to_string(&spec).unwrap())).unwrap();
        }
        let in_chart: Value = serde_saphyr::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
        assert!(in_chart == spec, "{} is out of date; its first line says how to make it", path.display());
    }
}
