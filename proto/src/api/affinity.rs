//! Which Nodes a pod or a volume asks for, as the scheduler and the kubelet read it.

use serde::Deserialize;

use crate::api::labels::Labels;

/// A pod's `affinity`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: NodeAffinity,
}

/// The `nodeAffinity` of a pod or of a PersistentVolume.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    #[serde(alias = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: NodeSelector,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<PreferredTerm>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct PreferredTerm {
    weight: i32,
    preference: NodeSelectorTerm,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Requirement {
    fn holds(&self, actual: Option<&str>) -> bool {
        let number = |value: Option<&str>| value?.parse::<i64>().ok();
        let numbers = number(actual).zip(number(self.values.first().map(String::as_str)));
        let is_among = self.values.iter().any(|value| Some(value.as_str()) == actual);
        match self.operator.as_str() {
            "In" => is_among,
            "NotIn" => !is_among,
            "Exists" => actual.is_some(),
            "DoesNotExist" => actual.is_none(),
            "Gt" => numbers.is_some_and(|(actual, limit)| actual > limit),
            "Lt" => numbers.is_some_and(|(actual, limit)| actual < limit),
            _ => false,
        }
    }
}

impl NodeSelectorTerm {
    fn is_met(&self, name: &str, labels: &Labels) -> bool {
        self.match_expressions.iter().all(|it| it.holds(labels.get(&it.key).map(String::as_str)))
            && self.match_fields.iter().all(|it| it.holds(Some(name)))
    }
}

impl NodeAffinity {
    /// Whether it holds for the Node with this name and these labels.
    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        let terms = &self.required.node_selector_terms;
        terms.is_empty() || terms.iter().any(|term| term.is_met(name, labels))
    }
}

impl Affinity {
    /// Whether it and the pod's `node_selector` both hold for the Node with this name and these labels.
    pub fn matches(&self, node_selector: &Labels, name: &str, labels: &Labels) -> bool {
        node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.node_affinity.matches(name, labels)
    }

    /// Adds up the weights of the preferred terms that this Node meets.
    pub fn preference(&self, name: &str, labels: &Labels) -> i64 {
        let met = self.node_affinity.preferred.iter().filter(|it| it.preference.is_met(name, labels));
        met.map(|it| i64::from(it.weight)).sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_selector_and_one_of_the_terms_must_hold() {
        let labels = Labels::from([("tills".into(), "3".into())]);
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
            let affinity: Affinity = from_value(json!({ "nodeAffinity": required })).unwrap();
            assert_eq!(affinity.matches(&from_value(selector).unwrap(), "shop", &labels), expected, "{affinity:?}");
        }
    }
}
