//! Keeps the node's name in `/etc/hosts`. The kubelet looks it up every 10 s, and would ask the name servers each time.

use std::io::ErrorKind;

use anyhow::Context;

/// The path of the hosts file.
pub const PATH: &str = "/etc/hosts";
const COMMENT: &[u8] = b"# holdfast-edge";

fn lines(hosts: &[u8]) -> impl Iterator<Item = &[u8]> {
    hosts.split_inclusive(|&byte| byte == b'\n')
}

/// The file with our line only if `name` needs it. The kubelet passes over a loopback address, and takes that of the default route.
fn with_name(hosts: &[u8], name: Option<&str>) -> Vec<u8> {
    let is_ours = |line: &[u8]| line.trim_ascii_end().ends_with(COMMENT);
    let names = |line: &[u8], name: &str| {
        let entry = line.split(|&byte| byte == b'#').next().unwrap_or_default();
        entry.split(u8::is_ascii_whitespace).any(|word| word.eq_ignore_ascii_case(name.as_bytes()))
    };
    if name.is_some_and(|name| lines(hosts).any(|line| names(line, name))) {
        return hosts.into();
    }
    let mut changed: Vec<u8> = lines(hosts).filter(|line| !is_ours(line)).flatten().copied().collect();
    if let Some(name) = name {
        if changed.last().is_some_and(|&last| last != b'\n') {
            changed.push(b'\n');
        }
        changed.extend([format!("127.0.1.1\t{name} ").as_bytes(), COMMENT, b"\n"].concat());
    }
    changed
}

/// Adds the name unless it is there, or with `None` takes our line out. Gives whether the file has changed.
pub fn set_name(name: Option<&str>) -> anyhow::Result<bool> {
    let hosts = match std::fs::read(PATH) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.with_context(|| format!("cannot read {PATH}"))?,
    };
    let changed = with_name(&hosts, name);
    if changed != hosts {
        // It may be a link.
        super::system::write(&std::fs::canonicalize(PATH).unwrap_or(PATH.into()), &changed, 0o644)?;
    }
    Ok(changed != hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_is_added_once_and_the_owners_lines_stay_as_they_are() {
        for hosts in [&b""[..], b"127.0.0.1 localhost\r\n# shop, caf\xe9\r\n", b"\xef\xbb\xbf10.0.0.1 shop-2 # shop\n"]
        {
            let added = with_name(hosts, Some("shop"));
            assert_eq!(added, [hosts, b"127.0.1.1\tshop # holdfast-edge\n"].concat());
            assert_eq!(with_name(&added, Some("shop")), added);
            assert_eq!(with_name(&added, None), hosts);
        }
        assert_eq!(with_name(b"10.0.0.1\tShop\r\n", Some("shop")), b"10.0.0.1\tShop\r\n");
        assert_eq!(with_name(b"::1 a", Some("b")), b"::1 a\n127.0.1.1\tb # holdfast-edge\n");
    }
}
