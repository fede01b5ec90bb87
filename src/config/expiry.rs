//! A job's `ttl` and `jitter`.

use super::section::Section;
use super::{Level, duration};
use crate::model::{Error, Expiry};

/// A job that `may_be_silent` need not say, and then its keys never expire.
pub(super) fn read(section: &mut Section, may_be_silent: bool) -> Option<Expiry> {
    if !may_be_silent {
        section.demand("ttl", "\"1h\", or \"never\"");
    }
    let ttl = section.optional("ttl", |value| {
        if value.as_integer().is_some_and(|number| matches!(number.as_str(), "-1" | "0")) {
            return Err(Error::permanent("is not a duration")
                .help("for keys that do not expire, write \"never\""));
        }
        duration::or_word("never", duration::positive, value)
    });
    let ttl = ttl.or((may_be_silent && !section.has("ttl")).then_some(None));
    let jitter = section.optional("jitter", |value| {
        let percent = value.as_str().and_then(|text| text.trim().strip_suffix('%'));
        match percent.and_then(|number| number.trim().parse::<f64>().ok()) {
            Some(percent @ 0.0..=100.0) => {
                Ok(ttl.flatten().unwrap_or_default().mul_f64(percent / 100.0))
            }
            _ => duration::any(value),
        }
    });
    let idle = [
        ("jitter", jitter.is_some_and(|jitter| !jitter.is_zero())),
        ("stale_if_error", section.has("stale_if_error")),
    ];
    for (key, _) in idle.into_iter().filter(|(_, is_set)| *is_set && ttl == Some(None)) {
        let error = Error::permanent(format!("`{key}` does nothing for keys that never expire"));
        section.report(Level::Warning, key, error.help("remove it"));
    }
    Some(
        ttl?.map_or(Expiry::Never, |ttl| Expiry::After { ttl, jitter: jitter.unwrap_or(ttl / 10) }),
    )
}
