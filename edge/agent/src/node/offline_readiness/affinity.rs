//! Whether a pod's selector and required affinity hold for its Node. The kubelet checks that again at each of its starts.

use serde_json::Value;

use crate::node::needs::at;

fn holds(requirement: &Value, actual: &Value) -> bool {
    let values = at(requirement, "values");
    let number = |value: &Value| value.as_str()?.parse::<i64>().ok();
    let numbers = number(actual).zip(number(&requirement["values"][0]));
    match requirement["operator"].as_str().unwrap_or_default() {
        "In" => values.contains(&actual),
        "NotIn" => !values.contains(&actual),
        "Exists" => !actual.is_null(),
        "DoesNotExist" => actual.is_null(),
        "Gt" => numbers.is_some_and(|(actual, limit)| actual > limit),
        "Lt" => numbers.is_some_and(|(actual, limit)| actual < limit),
        _ => false,
    }
}

pub fn matches(pod: &Value, node: &Value) -> bool {
    let metadata = &node["metadata"];
    let label = |key: &str| &metadata["labels"][key];
    let is_met = |term: &&Value| {
        let mut of_labels = at(term, "matchExpressions").into_iter();
        of_labels.all(|it| holds(it, label(it["key"].as_str().unwrap_or_default())))
            && at(term, "matchFields").into_iter().all(|it| holds(it, &metadata["name"]))
    };
    let terms = at(pod, "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms");
    let mut selector = pod["spec"]["nodeSelector"].as_object().into_iter().flatten();
    selector.all(|(key, value)| label(key) == value) && (terms.is_empty() || terms.iter().any(is_met))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_selector_and_one_of_the_terms_must_hold() {
        let node = json!({ "metadata": { "name": "shop", "labels": { "tills": "3" } } });
        let term = |operator, value| json!({ "matchExpressions": [{ "key": "tills", "operator": operator, "values": [value] }] });
        let by_name = json!({ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": ["shop"] }] });
        for (selector, terms, expected) in [
            (json!({ "tills": "3" }), json!([]), true),
            (json!({ "tills": "4" }), json!([by_name]), false),
            (json!({}), json!([term("NotIn", "3"), by_name]), true),
            (json!({}), json!([term("Lt", "3"), term("DoesNotExist", ""), term("In", "4")]), false),
            (json!({}), json!([term("Gt", "2")]), true),
        ] {
            let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
            let pod = json!({ "spec": { "nodeSelector": selector, "affinity": { "nodeAffinity": required } } });
            assert_eq!(matches(&pod, &node), expected, "{pod}");
        }
    }
}
