//! A job's `type`, and which settings go with it.

use super::section::{Section, Value, text};
use super::{filter, pages};
use crate::model::{Error, KeyType, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Keys(KeyType),
    Bloom,
    Url,
}

/// Refuses the settings that a job of this `kind` would ignore, and asks for those that it needs.
pub(super) fn check_type(section: &Section, kind: Type) {
    let refuse = |keys: &[&str], why: &str, help: &str| {
        for key in keys.iter().filter(|key| section.has(key)) {
            section.error(key, Error::permanent(why).help(help));
        }
    };
    match kind {
        Type::Keys(KeyType::Zset) => section.demand("score", "\"column\""),
        _ => refuse(&["score"], "is only for sorted sets", "remove it, or set type = \"zset\""),
    }
    match kind {
        Type::Bloom => {
            refuse(&["omit", "tags", "lookup", "backup"], "is not for filters", "remove it")
        }
        _ => refuse(&filter::SETTINGS, "is only for filters", "remove it, or set type = \"bloom\""),
    }
    if kind != Type::Url {
        refuse(&pages::SETTINGS, "is only for URL jobs", "remove it, or set type = \"url\"");
    } else if section.has("key") {
        refuse(
            &["value", "omit", "lookup"],
            "is not for URL jobs",
            "remove it; the value is the page's body",
        );
    } else {
        refuse(&["value", "omit", "lookup"], "is not for URL jobs", "remove it");
        let for_keys = [
            "ttl",
            "jitter",
            "caches",
            "backup",
            "stale_if_error",
            "prune",
            "hold",
            "follow",
            "cursor",
        ];
        refuse(
            &for_keys,
            "is only for a URL job that stores its pages",
            "add a `key`, or remove it",
        );
    }
    if kind == Type::Keys(KeyType::Hash) {
        refuse(&["value"], "is not for hashes", "choose the fields in the query, or with `omit`");
    } else if section.has("value") {
        refuse(&["omit"], "does nothing beside `value`", "keep one");
    }
    if kind != Type::Keys(KeyType::String) {
        refuse(&["missing_value"], "is only for strings", "remove it");
    }
}

pub(super) fn parse_type(value: &Value) -> Result<Type> {
    let typed = text(value)?.trim();
    let mut all = KeyType::ALL
        .map(|it| (it.name(), Type::Keys(it)))
        .into_iter()
        .chain([("bloom", Type::Bloom), ("url", Type::Url)]);
    let names = Vec::from_iter(all.clone().map(|(name, _)| name)).join(", ");
    all.find_map(|(name, kind)| name.eq_ignore_ascii_case(typed).then_some(kind)).ok_or_else(|| {
        Error::permanent(format!("is `{typed}`, which is no type"))
            .help(format!("the types are {names}"))
    })
}
