//! Pins as they are written: in kubectl's words.

use std::str::FromStr;

use clap::Parser;
use holdfast_common::process::one_line;
use holdfast_proto::api::fields::FieldSelector;
use holdfast_proto::api::labels::{LabelSelector, check_subdomain};
use holdfast_proto::api::scope::is_segment;

/// Resources whose objects have DNS names. Others, such as roles, take nearly any name.
const WITH_DNS_NAMES: &str = "configmap cm daemonset ds deployment deploy endpoint ep endpointslice job cronjob cj \
                              namespace ns node no persistentvolume pv persistentvolumeclaim pvc pod po replicaset rs \
                              secret service svc serviceaccount sa statefulset sts";

#[derive(Debug, Clone, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct Pin {
    /// As it was given.
    #[arg(skip)]
    pub(super) text: String,
    pub(super) resource: String,
    pub(super) name: Option<String>,
    #[arg(long, short, default_value = "default")]
    pub(super) namespace: String,
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    pub(super) all_namespaces: bool,
    #[arg(long, short = 'l', default_value = "")]
    pub(super) selector: LabelSelector,
    #[arg(long, default_value = "")]
    pub(super) field_selector: FieldSelector,
}

/// Pins with `;` between them. There may be none between two of those, or at an end.
#[derive(Debug, Clone)]
pub struct PinList(pub Vec<Pin>);

impl FromStr for PinList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(';').filter(|pin| !pin.trim().is_empty()).map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Pin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = shlex::split(text.trim()).ok_or("a quote is not closed")?;
        if let Some(word) = words.iter().find(|word| word.starts_with(is_typographic)) {
            return Err(format!("{word:?} starts with a typographic dash or quote; type a plain - or '"));
        }
        let first_line = |error: clap::Error| {
            one_line(error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
        };
        let mut pin = Self { text: one_line(text), ..Self::try_parse_from(words).map_err(first_line)? };
        if let (Some((resource, name)), None) = (pin.resource.clone().split_once('/'), &pin.name) {
            (pin.resource, pin.name) = (resource.into(), Some(name.into()));
        }
        pin.check_names().map(|()| pin)
    }
}

/// What a word processor makes of `-`, `'` and `"`.
fn is_typographic(c: char) -> bool {
    matches!(c, '\u{2010}'..='\u{2015}' | '\u{2018}'..='\u{201f}' | '\u{2212}')
}

impl Pin {
    fn check_names(&self) -> Result<(), String> {
        if self.resource.contains(',') {
            return Err("give one resource in each --pin".into());
        }
        if let Some(word) = [&self.resource].into_iter().chain(&self.name).find(|word| !is_segment(word)) {
            return Err(format!("{word:?} is not a name"));
        }
        let resource = self.resource.to_lowercase();
        let has_dns_names =
            WITH_DNS_NAMES.split_whitespace().any(|it| resource == it || resource.strip_suffix('s') == Some(it));
        let mut dns_names = [&self.namespace].into_iter().chain(self.name.iter().filter(|_| has_dns_names));
        dns_names.try_for_each(|word| check_subdomain(word).map_err(|why| format!("{word:?} is not a name: {why}")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_that_no_object_can_have_is_refused() {
        for (text, cause) in [
            ("pods \u{2013}A", "typographic"),
            ("widgets \u{2014}all-namespaces", "typographic"),
            ("cm -l \u{2018}a=1\u{2019}", "typographic"),
            ("Pods/My_Pod", "lower-case"),
            ("cm -n Shop", "lower-case"),
            ("roles a%b", "not a name"),
        ] {
            assert!(text.parse::<Pin>().unwrap_err().contains(cause), "{text}");
        }
        for text in ["clusterroles system:Node_1", "no/shop-17", "ipaddresses 2001:db8::1"] {
            assert_eq!(text.parse::<Pin>().unwrap().text, text);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn separators_and_spaces_change_no_pin(pins in proptest::collection::vec("(cm|pods)(/a)?( -A| -n b)?", 0..4), gap in "[ \r]?;[ ;]{0,3}") {
            let PinList(parsed) = format!("{gap}{}{gap}", pins.join(&gap)).parse().unwrap();
            prop_assert_eq!(parsed.into_iter().map(|pin| pin.text).collect::<Vec<_>>(), pins);
        }
    }
}
