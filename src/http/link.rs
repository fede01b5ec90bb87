//! The `Link` header of RFC 8288. Its URLs and quoted texts may hold commas and semicolons.

use reqwest::header::{HeaderMap, LINK};

/// The target of the link whose relation is `next`.
pub(super) fn next(headers: &HeaderMap) -> Option<String> {
    headers
        .get_all(LINK)
        .iter()
        .find_map(|value| next_in(&String::from_utf8_lossy(value.as_bytes())))
}

fn next_in(mut rest: &str) -> Option<String> {
    loop {
        let (target, after) = rest.split_once('<')?.1.split_once('>')?;
        let parameters = split_unquoted(after, ',').next()?;
        let relations = split_unquoted(parameters, ';').find_map(|parameter| {
            let (name, value) = parameter.split_once('=')?;
            name.trim().eq_ignore_ascii_case("rel").then(|| value.trim().trim_matches('"'))
        });
        if relations
            .unwrap_or_default()
            .split_whitespace()
            .any(|it| it.eq_ignore_ascii_case("next"))
        {
            return Some(target.trim().to_owned());
        }
        rest = &after[parameters.len()..];
    }
}

fn split_unquoted(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    text.split(move |letter| {
        is_quoted ^= letter == '"' && !is_escaped;
        is_escaped = is_quoted && letter == '\\' && !is_escaped;
        letter == separator && !is_quoted
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_relation_decides(
            urls in prop::array::uniform2("/[a,;=?\"]{0,6}"),
            title in "(a|,|;|<|>|rel=next|\\\\\"){0,5}",
            relation in prop::sample::select(&["rel=next", "REL = \"Next\"", "rel=\"last next\""]),
        ) {
            let other = format!("<{}>; title=\"{title}\"; rel=\"nextish\"", urls[0]);
            prop_assert_eq!(super::next_in(&other), None);
            let both = format!("{other}, <{}> ;title=\"{title}\";{relation}", urls[1]);
            prop_assert_eq!(super::next_in(&both), Some(urls[1].clone()));
        }
    }
}
