//! Text with `{column}` holes, in which a literal brace is doubled.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Error;

/// A key that can be cut in more ways than this is not worth narrowing a query by.
const MOST_SPLITS: usize = 64;

/// Literal text and columns in turn: `literals` has one more element than `columns`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Template {
    literals: Vec<String>,
    columns: Vec<String>,
}

impl Template {
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The text before, between and after the columns. Two templates with the same literals make
    /// keys of one shape.
    pub fn literals(&self) -> &[String] {
        &self.literals
    }

    /// What every rendering starts with.
    pub fn prefix(&self) -> &str {
        &self.literals[0]
    }

    /// Whether a rendering could start with `prefix`, as far as its own prefix tells.
    pub fn overlaps(&self, prefix: &str) -> bool {
        self.prefix().starts_with(prefix) || prefix.starts_with(self.prefix())
    }

    /// How much of it is literal. Of two templates that fit a key, the one with more fits better.
    pub fn fixed_length(&self) -> usize {
        self.literals.iter().map(String::len).sum()
    }

    /// Whether some row could render as `text`.
    pub fn could_make(&self, text: &[u8]) -> bool {
        let Some(mut rest) = text.strip_prefix(self.prefix().as_bytes()) else { return false };
        let Some((last, between)) = self.literals[1..].split_last() else { return rest.is_empty() };
        for literal in between {
            match memchr::memmem::find(rest, literal.as_bytes()) {
                Some(at) => rest = &rest[at + literal.len()..],
                None => return false,
            }
        }
        rest.ends_with(last.as_bytes())
    }

    /// Whether `text` is so plainly of this template that it counts as its job's, whoever wrote
    /// it: the template starts with fixed text, and no column has to span a `:`.
    pub fn claims(&self, text: &[u8]) -> bool {
        let colons = |text: &[u8]| memchr::memchr_iter(b':', text).count();
        !self.prefix().is_empty()
            && self.could_make(text)
            && colons(text)
                == self.literals.iter().map(|literal| colons(literal.as_bytes())).sum::<usize>()
    }

    /// What `text` has from its first column to its last, if some row could render as it.
    pub fn middle<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        self.could_make(text).then(|| &text[self.prefix().len()..text.len() - self.suffix().len()])
    }

    /// The rendering that has this [`Self::middle`].
    pub fn around(&self, middle: &[u8]) -> Vec<u8> {
        [self.prefix().as_bytes(), middle, self.suffix().as_bytes()].concat()
    }

    /// The same, after some more literal text.
    #[must_use]
    pub fn behind(&self, prefix: &str) -> Self {
        let mut longer = self.clone();
        longer.literals[0].insert_str(0, prefix);
        longer
    }

    /// The same over other columns, if `rename` has a name for each.
    pub fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let columns = self.columns.iter().map(|name| rename(name)).collect::<Option<_>>()?;
        Some(Self { literals: self.literals.clone(), columns })
    }

    /// That of one column and nothing else.
    pub fn bare(column: &str) -> Self {
        Self { literals: vec![String::new(); 2], columns: vec![column.to_owned()] }
    }

    /// The same columns between other `literals`, if those are as many.
    pub fn with_literals<'a>(&self, literals: impl Iterator<Item = &'a str>) -> Option<Self> {
        let literals = Vec::from_iter(literals.map(str::to_owned));
        (literals.len() == self.literals.len())
            .then(|| Self { literals, columns: self.columns.clone() })
    }

    /// How `text` is written in a template.
    pub fn quote(text: &str) -> String {
        text.replace('{', "{{").replace('}', "}}")
    }

    fn suffix(&self) -> &str {
        self.literals[1..].last().map_or("", String::as_str)
    }

    /// Every way to read `text` as this template: for each, the text of each column. `None` if
    /// there are very many.
    pub fn split<'a>(&self, text: &'a [u8]) -> Option<Vec<Vec<&'a [u8]>>> {
        let mut ways = Vec::from_iter(
            text.strip_prefix(self.prefix().as_bytes()).map(|rest| (Vec::new(), rest)),
        );
        for (index, literal) in self.literals.iter().enumerate().skip(1) {
            let (literal, is_last) = (literal.as_bytes(), index == self.columns.len());
            let mut longer = Vec::new();
            for (values, rest) in ways {
                let first = if is_last { rest.len().saturating_sub(literal.len()) } else { 0 };
                for at in (first..=rest.len()).filter(|&at| rest[at..].starts_with(literal)) {
                    longer.push((
                        [&values[..], &[&rest[..at]]].concat(),
                        &rest[at + literal.len()..],
                    ));
                    if longer.len() > MOST_SPLITS {
                        return None;
                    }
                }
            }
            ways = longer;
        }
        Some(
            ways.into_iter()
                .filter(|(_, rest)| rest.is_empty())
                .map(|(values, _)| values)
                .collect(),
        )
    }
}

impl From<Template> for String {
    fn from(template: Template) -> Self {
        template.to_string()
    }
}

impl TryFrom<String> for Template {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |problem: &str| {
            Err(Error::permanent(problem)
                .help("write a column as {name}, and a literal brace as {{ or }}"))
        };
        let (mut literals, mut columns) = (Vec::new(), Vec::new());
        let (mut literal, mut rest) = (String::new(), text);
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            literal.push_str(&rest[..at]);
            if let Some(after) = after.strip_prefix(brace) {
                literal.push_str(brace);
                rest = after;
                continue;
            }
            if brace == "}" {
                return refuse("has a `}` that closes nothing");
            }
            match after.split_once('}') {
                Some((name, _)) if name.trim().is_empty() => return refuse("has an empty `{}`"),
                Some((name, after)) if !name.contains('{') => {
                    literals.push(std::mem::take(&mut literal));
                    columns.push(name.trim().to_owned());
                    rest = after;
                }
                _ => return refuse("has a `{` that is never closed"),
            }
        }
        literals.push(literal + rest);
        Ok(Self { literals, columns })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, literal) in self.literals.iter().enumerate() {
            f.write_str(&Self::quote(literal))?;
            if let Some(column) = self.columns.get(index) {
                write!(f, "{{{column}}}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Template;

    #[test]
    fn doubled_braces_make_a_hash_tag() {
        let template: Template = "{{user:{id}}}:cart".parse().unwrap();
        assert_eq!(template.literals, ["{user:", "}:cart"]);
        assert_eq!(template.columns, ["id"]);
        assert!(!template.could_make(b"{user:7}:cart:old") && !template.could_make(b"user:7"));
    }

    #[test]
    fn a_template_claims_only_keys_whose_columns_span_no_colon() {
        let claims = |template: &str, key: &str| {
            template.parse::<Template>().unwrap().claims(key.as_bytes())
        };
        assert!(claims("user:{id}", "user:7") && claims("a:{x}-{y}:z", "a:1-2:z"));
        assert!(!claims("user:{id}", "user:7:cart") && !claims("{id}:cart", "7:cart"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_template_reads_back_and_knows_what_it_makes(
            first in "[a:{}é]{0,4}",
            holes in prop::collection::vec(("[a-z_]{1,4}", "[a:{}é]{0,4}", "[a:{}]{0,3}"), 0..4),
        ) {
            let literals = [first.clone()].into_iter().chain(holes.iter().map(|hole| hole.1.clone()));
            let columns = holes.iter().map(|hole| hole.0.clone()).collect();
            let template = Template { literals: literals.collect(), columns };
            prop_assert_eq!(&template.to_string().parse::<Template>().unwrap(), &template);
            let made = holes.iter().fold(first, |made, (_, literal, value)| made + value + literal);
            prop_assert!(template.could_make(made.as_bytes()));
            let values: Vec<_> = holes.iter().map(|hole| hole.2.as_bytes()).collect();
            prop_assert!(template.split(made.as_bytes()).is_none_or(|ways| ways.contains(&values)));
        }

        #[test]
        fn whatever_is_accepted_is_understood_whole(text in "[a{}é]{0,8}") {
            if let Ok(template) = text.parse::<Template>() {
                prop_assert_eq!(template.to_string(), text);
            }
        }
    }
}
