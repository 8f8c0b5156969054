//! `NO_PROXY`, with the meaning that Go gives it.

use std::net::IpAddr;

use ipnet::IpNet;

/// Whether the list says that `host` is reached directly. An IPv6 `host` has no brackets.
pub fn exempts(list: &str, host: &str, port: u16) -> bool {
    let host = host.to_ascii_lowercase();
    list.to_ascii_lowercase().split(',').any(|entry| names(entry.trim(), &host, port))
}

fn names(entry: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let (name, only_port) = split_port(entry);
    if name.is_empty() || only_port.is_some_and(|only| only != port.to_string()) {
        return false;
    }
    if entry == "*" {
        return true;
    }
    if let Some(address) = address {
        return name.parse() == Ok(address);
    }
    // A leading dot leaves the domain itself out.
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => is_below(host, domain),
        None => host == name || is_below(host, name),
    }
}

fn is_below(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
}

fn split_port(entry: &str) -> (&str, Option<&str>) {
    match entry.rsplit_once(':') {
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => {
            (name.trim_matches(['[', ']']), Some(port).filter(|port| !port.is_empty()))
        }
        _ => (entry.trim_matches(['[', ']']), None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::exempts;

    #[test]
    fn each_form_of_entry_names_what_it_does_in_go() {
        let cases = [
            ("*", "192.0.2.1", true),
            ("", "hub.example.com", false),
            ("a.test, Example.COM\r", "hub.example.com", true),
            ("example.com", "example.com", true),
            ("example.com", "badexample.com", false),
            (".example.com", "example.com", false),
            ("*.example.com", "hub.example.com", true),
            ("hub.example.com:10000", "hub.example.com", true),
            ("hub.example.com:443", "hub.example.com", false),
            ("192.0.2.1:10000", "192.0.2.1", true),
            ("192.0.2.1:443", "192.0.2.1", false),
            ("192.0.2.7/24", "192.0.2.1", true),
            ("192.0.3.0/24", "192.0.2.1", false),
            ("2.1", "192.0.2.1", false),
            ("2001:db8:0::1", "2001:db8::1", true),
            ("[2001:db8::1]:10000", "2001:db8::1", true),
            ("[2001:db8::1]:443", "2001:db8::1", false),
            (":10000", "hub.example.com", false),
        ];
        for (list, host, expected) in cases {
            assert_eq!(exempts(list, host, 10000), expected, "{list:?} and {host}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_entry_counts_whatever_stands_around_it(junk in "[a-c1:/.,\\[\\] é]{0,12}", host in "[x-z]{1,3}(\\.[x-z]{1,3})?", port: u16) {
            prop_assert!(!exempts(&junk, &host, port));
            let list = format!("{junk}, {host}:{port} ,{junk}");
            prop_assert!(exempts(&list, &host, port));
            prop_assert!(!exempts(&list, &host, port.wrapping_add(1)));
        }
    }
}
