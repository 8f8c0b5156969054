//! Whether a pod's selector and required affinity hold for its Node. The kubelet checks that again at each of its
//! starts.

use crate::node::kinds::node::Node;
use crate::node::kinds::pod::{NodeSelectorTerm, Pod, Requirement};

fn holds(Requirement { operator, values, .. }: &Requirement, actual: Option<&String>) -> bool {
    let number = |value: Option<&String>| value?.parse::<i64>().ok();
    let numbers = number(actual).zip(number(values.first()));
    let is_among = actual.is_some_and(|actual| values.contains(actual));
    match operator.as_str() {
        "In" => is_among,
        "NotIn" => !is_among,
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => numbers.is_some_and(|(actual, limit)| actual > limit),
        "Lt" => numbers.is_some_and(|(actual, limit)| actual < limit),
        _ => false,
    }
}

/// Whether the kubelet would admit the pod to this Node.
pub fn matches(Pod { spec, .. }: &Pod, Node { metadata, .. }: &Node) -> bool {
    let is_met = |term: &NodeSelectorTerm| {
        term.match_expressions.iter().all(|it| holds(it, metadata.labels.get(&it.key)))
            && term.match_fields.iter().all(|it| holds(it, Some(&metadata.name)))
    };
    let terms = &spec.affinity.node_affinity.required.node_selector_terms;
    spec.node_selector.iter().all(|(key, value)| metadata.labels.get(key) == Some(value))
        && (terms.is_empty() || terms.iter().any(is_met))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_selector_and_one_of_the_terms_must_hold() {
        let node = json!({ "metadata": { "name": "shop", "labels": { "tills": "3" } } });
        let node = serde_json::from_value(node).unwrap();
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
            assert_eq!(matches(&serde_json::from_value(pod.clone()).unwrap(), &node), expected, "{pod}");
        }
    }
}
