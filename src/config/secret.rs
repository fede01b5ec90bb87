//! Settings that come from the environment or from a file of their own.

use std::path::{Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::file::read_text;
use super::section::{Section, Value, text};
use crate::model::{Error, Result, Retry, Template};

/// A setting and its `_file` twin.
pub(super) type Twins = [&'static str; 2];

/// Reads whichever of the twins is set. `parse` must not put its input into an error.
pub(super) fn read<T>(
    section: &mut Section,
    [key, file_key]: Twins,
    folder: &Path,
    parse: impl Fn(&str) -> Result<T>,
) -> Option<T> {
    if section.has(key) && section.has(file_key) {
        let error = Error::permanent(format!("and `{key}` are both set")).help("keep one");
        section.error(file_key, error);
    }
    let inline = section.optional(key, |value| parse(&expand(text(value)?)?));
    let from_file = section.optional(file_key, |value| {
        let content = read_text(&folder.join(expand(text(value)?)?)).map_err(out_of_reach)?;
        parse(content.trim_end_matches('\n'))
    });
    inline.or(from_file)
}

/// The path of a text file that can be read now.
pub(super) fn readable_path(value: &Value, folder: &Path) -> Result<PathBuf> {
    let path = folder.join(expand(text(value)?)?);
    read_text(&path).map_err(out_of_reach)?;
    Ok(path)
}

/// As with a variable that is not set, the same configuration may do where the daemon runs.
fn out_of_reach(error: Error) -> Error {
    Error { retry: Retry::Passing, ..error.within("is of no use") }
}

/// Puts the environment's value in place of each `${NAME}`. `$${` stands for `${` itself.
pub(super) fn expand(text: &str) -> Result<String> {
    expand_with(text, |name| std::env::var(name).ok())
}

/// As [`expand`], for the text of a template. No brace in a variable makes a hole.
pub(super) fn expand_for_template(text: &str) -> Result<String> {
    expand_with(text, |name| std::env::var(name).ok().map(|value| Template::quote(&value)))
}

fn expand_with(mut rest: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        out.push_str(before);
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let Some((name, after)) = after.split_once('}').filter(|(name, _)| is_name(name)) else {
            return Err(Error::permanent("has a `${` that is not followed by a name and `}`")
                .help("write ${NAME} for a variable, and $${ for those two characters"));
        };
        let value = variable(name).ok_or_else(|| {
            Error::passing(format!("uses the environment variable {name}, which is not set"))
                .help(format!("set {name} where preheat runs"))
        })?;
        // A user or a password stays text, whatever it holds, inside the URL around it.
        let authority = out.split_once("://").map(|(_, authority)| authority);
        if authority.is_some_and(|text| !text.contains(['/', '@'])) && after.contains('@') {
            out.push_str(
                &utf8_percent_encode(&value, NON_ALPHANUMERIC).to_string().replace("%3A", ":"),
            );
        } else {
            out.push_str(&value);
        }
        rest = after;
    }
    Ok(out + rest)
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;

    use super::expand_with;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_password_stays_a_password(password in ".{1,20}") {
            let text = expand_with("postgres://app:${P}@db/shop", |_| Some(password.clone())).unwrap();
            let url = url::Url::parse(&text).unwrap();
            let read = percent_decode_str(url.password().unwrap()).decode_utf8().unwrap();
            prop_assert_eq!((url.host_str(), url.path(), &*read), (Some("db"), "/shop", &*password));
        }
    }

    #[test]
    fn a_whole_url_a_host_and_an_escape_are_left_as_they_are() {
        let expand = |text| expand_with(text, |_| Some("a@b:1/c".into())).unwrap();
        assert_eq!(expand("${URL}"), "a@b:1/c");
        assert_eq!(expand("redis://${REST}"), "redis://a@b:1/c");
        assert_eq!(expand("pa$$word$${X}"), "pa$$word${X}");
    }
}
