//! Label selectors, with the grammar and the quirks of kube-apiserver.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::{Malformed, malformed};

/// An object's labels, by key.
pub type Labels = BTreeMap<String, String>;

/// A set of requirements that must all hold. Equal sets print the same.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LabelSelector(BTreeSet<Requirement>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Test {
    Present,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

impl Test {
    fn accepts(&self, value: Option<&String>) -> bool {
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Test::Present => value.is_some(),
            Test::Absent => value.is_none(),
            Test::In(set) => value.is_some_and(|value| set.contains(value)),
            Test::NotIn(set) => value.is_none_or(|value| !set.contains(value)),
            Test::Above(bound) => number().is_some_and(|number| number > *bound),
            Test::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }

    /// May say no when the answer is yes, never the reverse.
    fn implies(&self, other: &Test) -> bool {
        match (self, other) {
            (Test::In(set), _) => set.iter().all(|value| other.accepts(Some(value))),
            (Test::Absent, _) => other.accepts(None),
            (Test::NotIn(ours), Test::NotIn(theirs)) => ours.is_superset(theirs),
            (Test::Above(_) | Test::Below(_), Test::Present) => true,
            _ => self == other,
        }
    }
}

impl LabelSelector {
    /// Whether it has no requirements, and so selects everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it selects an object with these labels.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.test.accepts(labels.get(&requirement.key)))
    }

    /// Whether this is sure to select all that `narrower` does.
    pub fn covers(&self, narrower: &Self) -> bool {
        self.0.iter().all(|ours| narrower.0.iter().any(|it| it.key == ours.key && it.test.implies(&ours.test)))
    }

    /// Gives the labels that every selected object has.
    pub fn equalities(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|requirement| match &requirement.test {
            Test::In(set) if set.len() == 1 => Some((requirement.key.as_str(), set.first()?.as_str())),
            _ => None,
        })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join = |set: &BTreeSet<String>| set.iter().map(String::as_str).collect::<Vec<_>>().join(",");
        for (index, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "," })?;
            match test {
                Test::Present => write!(f, "{key}"),
                Test::Absent => write!(f, "!{key}"),
                Test::In(set) if set.len() == 1 => write!(f, "{key}={}", join(set)),
                Test::NotIn(set) if set.len() == 1 => write!(f, "{key}!={}", join(set)),
                Test::In(set) => write!(f, "{key} in ({})", join(set)),
                Test::NotIn(set) => write!(f, "{key} notin ({})", join(set)),
                Test::Above(bound) => write!(f, "{key}>{bound}"),
                Test::Below(bound) => write!(f, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

impl FromStr for LabelSelector {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let mut tokens = Tokens(text);
        let mut requirements = BTreeSet::new();
        let mut more = !tokens.peek().is_empty();
        while more {
            requirements.insert(tokens.requirement()?);
            more = match tokens.next() {
                "," => true,
                "" => false,
                other => return Err(unexpected(other, "',' or the end")),
            };
        }
        Ok(Self(requirements))
    }
}

const SPACES: [char; 4] = [' ', '\t', '\r', '\n'];
const SYMBOLS: [char; 7] = ['=', '!', '(', ')', ',', '>', '<'];

/// The rest of a selector. The empty token is its end.
#[derive(Clone, Copy)]
struct Tokens<'a>(&'a str);

impl<'a> Tokens<'a> {
    fn next(&mut self) -> &'a str {
        let rest = self.0.trim_start_matches(SPACES);
        let length = if rest.starts_with("!=") || rest.starts_with("==") {
            2
        } else if rest.starts_with(SYMBOLS) {
            1
        } else {
            rest.find(|c| SPACES.contains(&c) || SYMBOLS.contains(&c)).unwrap_or(rest.len())
        };
        self.0 = &rest[length..];
        &rest[..length]
    }

    fn peek(mut self) -> &'a str {
        self.next()
    }

    fn take(&mut self, token: &str) -> bool {
        self.peek() == token && self.next() == token
    }

    fn at_boundary(self) -> bool {
        matches!(self.peek(), "" | ",")
    }

    fn requirement(&mut self) -> Result<Requirement, Malformed> {
        let negated = self.take("!");
        let key = self.next();
        if !is_key(key) {
            return Err(unexpected(key, "a label's key"));
        }
        let test = match () {
            () if negated => Test::Absent,
            () if self.at_boundary() => Test::Present,
            () => match self.next() {
                "=" | "==" => Test::In([self.operand()?].into()),
                "!=" => Test::NotIn([self.operand()?].into()),
                "in" => Test::In(self.set()?),
                "notin" => Test::NotIn(self.set()?),
                ">" => Test::Above(self.number()?),
                "<" => Test::Below(self.number()?),
                other => return Err(unexpected(other, "in, notin, =, ==, !=, > or <")),
            },
        };
        Ok(Requirement { key: key.into(), test })
    }

    fn value(&mut self) -> Result<String, Malformed> {
        let value = self.next();
        if is_name(value) { Ok(value.into()) } else { Err(unexpected(value, "a label's value")) }
    }

    fn operand(&mut self) -> Result<String, Malformed> {
        if self.at_boundary() { Ok(String::new()) } else { self.value() }
    }

    fn number(&mut self) -> Result<i64, Malformed> {
        let value = self.value()?;
        value.parse().map_err(|_| unexpected(&value, "an integer"))
    }

    fn set(&mut self) -> Result<BTreeSet<String>, Malformed> {
        if !self.take("(") {
            return Err(unexpected(self.peek(), "'('"));
        }
        let mut set = BTreeSet::new();
        let mut commas = 0;
        loop {
            let omitted = matches!(self.peek(), "," | ")");
            // The apiserver takes commas in pairs, and wants a value after a whole pair.
            if self.peek() == ")" && commas > 0 && commas % 2 == 0 {
                return Err(unexpected(")", "a label's value"));
            }
            commas = if omitted { commas + 1 } else { 1 };
            set.insert(if omitted { String::new() } else { self.value()? });
            match self.next() {
                ")" => return Ok(set),
                "," => {}
                other => return Err(unexpected(other, "',' or ')'")),
            }
        }
    }
}

fn unexpected(found: &str, expected: &str) -> Malformed {
    malformed!("unable to parse the label selector: found {found:?}, expected {expected}")
}

/// Reads one label, written as `KEY=VALUE`.
pub fn parse_label(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').filter(|(key, value)| is_key(key) && is_value(value))
}

/// Whether `text` can be a label's value.
pub fn is_value(text: &str) -> bool {
    text.is_empty() || is_name(text)
}

fn is_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

/// Whether `text` can be a label's key. That is also the form of an annotation's key and of a finalizer.
pub fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
        None => is_name(text),
    }
}

/// Checks `text` as [`is_subdomain`] does, and says what is wrong.
pub fn check_subdomain(text: &str) -> Result<(), &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    match text {
        _ if is_subdomain(text) => Ok(()),
        "" => Err("it is empty"),
        _ if !text.chars().all(is_allowed) => Err("use lower-case letters, digits, '-' and '.'"),
        _ if text.len() > 253 => Err("it is too long: a name has at most 253 characters"),
        _ => Err("it must have a letter or a digit at each end, and on both sides of each '.'"),
    }
}

/// Whether `text` is a DNS subdomain as Kubernetes defines it, and so fit to name a node.
pub fn is_subdomain(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part =
        |part: &str| part.starts_with(edge) && part.ends_with(edge) && part.chars().all(|c| edge(c) || c == '-');
    text.len() <= 253 && text.split('.').all(is_part)
}
