//! The syntax of field selectors. What a field means is in [`crate::api::selectable`].

use std::collections::BTreeSet;
use std::fmt::{self, Write};
use std::str::FromStr;

use crate::{Malformed, malformed};

/// The field that holds an object's name.
pub const NAME: &str = "metadata.name";
/// The field that holds an object's namespace.
pub const NAMESPACE: &str = "metadata.namespace";

const ESCAPED: [char; 3] = ['\\', ',', '='];

/// A set of terms that must all hold. Equal sets print the same.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FieldSelector(pub BTreeSet<Term>);

/// One comparison of a field with a value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub field: String,
    pub operator: Operator,
    pub value: String,
}

/// How a term compares: with `=` or with `!=`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operator {
    Is,
    IsNot,
}

impl Term {
    /// Makes the term `field=value`.
    pub fn is(field: &str, value: &str) -> Self {
        Self { field: field.into(), operator: Operator::Is, value: value.into() }
    }

    /// Whether the term holds for a field that has `value`.
    pub fn accepts(&self, value: &str) -> bool {
        (self.value == value) == (self.operator == Operator::Is)
    }
}

impl FieldSelector {
    /// Whether it has no terms, and so selects everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives the fields that every selected object has, with their values.
    pub fn equalities(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter(|term| term.operator == Operator::Is).map(|term| (&*term.field, &*term.value))
    }

    /// Gives the value that `field` must have, if a term demands one.
    pub fn required(&self, field: &str) -> Option<&str> {
        self.equalities().find(|(name, _)| *name == field).map(|(_, value)| value)
    }
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Term { field, operator, value }) in self.0.iter().enumerate() {
            let operator = if *operator == Operator::Is { "=" } else { "!=" };
            write!(f, "{}{field}{operator}", if index == 0 { "" } else { "," })?;
            for c in value.chars() {
                if ESCAPED.contains(&c) {
                    f.write_char('\\')?;
                }
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

impl FromStr for FieldSelector {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let mut escaped = false;
        let is_separator = |c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        };
        text.split(is_separator).filter(|term| !term.is_empty()).map(term).collect::<Result<_, _>>().map(Self)
    }
}

fn term(text: &str) -> Result<Term, Malformed> {
    let invalid = |why| malformed!("invalid field selector {text:?}: {why}");
    let (left, right) = text.split_once('=').ok_or_else(|| invalid("it has no = or !="))?;
    let (field, operator, right) = match left.strip_suffix('!') {
        Some(field) => (field, Operator::IsNot, right),
        None => (left, Operator::Is, right.strip_prefix('=').unwrap_or(right)),
    };
    let mut value = String::new();
    let mut rest = right.chars();
    while let Some(c) = rest.next() {
        value.push(match c {
            '\\' => rest.next().filter(|c| ESCAPED.contains(c)).ok_or_else(|| invalid("unknown escape"))?,
            '=' | ',' => return Err(invalid("= and , must be escaped in a value")),
            c => c,
        });
    }
    Ok(Term { field: field.into(), operator, value })
}
