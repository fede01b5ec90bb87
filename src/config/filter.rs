//! The settings of a `bloom` job.

use std::time::Duration;

use super::duration;
use super::section::{Section, Value, text, whole};
use crate::model::{Error, Filter, Format, Result, Template};

pub(super) const SETTINGS: [&str; 4] = ["error_rate", "capacity", "grace", "format"];

/// It reads them for any job, so that they are no unknown keys where they are only out of place.
pub(super) fn read(section: &mut Section) -> Filter {
    let filter = Filter {
        error_rate: section.optional("error_rate", error_rate).unwrap_or(0.001),
        capacity: section
            .optional("capacity", |value| whole(value, 1..=i64::MAX))
            .map(|count| count as u64),
        grace: section.optional("grace", duration::any).unwrap_or(Duration::from_secs(10)),
        format: section
            .optional("format", |value| parse_format(text(value)?))
            .unwrap_or(Format::Bitmap),
    };
    if let Err(error) = filter.shape(filter.capacity_for(0)) {
        let setting = if filter.capacity.is_some() { "capacity" } else { "error_rate" };
        section.report(super::Level::Error, setting, error);
    }
    filter
}

pub(super) fn check_key(section: &Section, key: &Template) {
    let error = if !key.columns().is_empty() {
        Error::permanent("has a column, but a filter is one key")
            .help("write a fixed name such as \"users:filter\"; `value` says what the items are")
    } else if key.prefix().contains(['{', '}']) && !has_hash_tag(key.prefix()) {
        Error::permanent("has a brace that makes no hash tag").help("take it out")
    } else {
        return;
    };
    section.error("key", error);
}

fn has_hash_tag(key: &str) -> bool {
    key.split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'))
        .is_some_and(|(tag, _)| !tag.is_empty())
}

fn parse_format(text: &str) -> Result<Format> {
    match &*text.trim().to_lowercase() {
        "bitmap" => Ok(Format::Bitmap),
        "redisbloom" => Ok(Format::RedisBloom),
        _ => Err(Error::permanent("is neither `bitmap` nor `redisbloom`")
            .help("`bitmap` works on any Redis")),
    }
}

fn error_rate(value: &Value) -> Result<f64> {
    let rate = match value {
        Value::Float(number) => number.as_str().parse().ok(),
        Value::String(text) => match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse::<f64>().ok().map(|percent| percent / 100.0),
            None => text.trim().parse().ok(),
        },
        _ => None,
    };
    rate.filter(|rate| *rate > 0.0 && *rate < 1.0).ok_or_else(|| {
        Error::permanent("must lie strictly between 0 and 1")
            .help("for one per cent, write 0.01 or \"1%\"")
    })
}
