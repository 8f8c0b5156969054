//! The one check of paths that are passed on to another server.

use percent_encoding::percent_decode_str;

/// Whether a server could take a path to lead outside of where it is appended: by `.` or `..`, or by `//` at its start.
pub fn may_escape(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    decoded.starts_with("//") || decoded.split(['/', '\\']).any(|segment| segment == "." || segment == "..")
}
