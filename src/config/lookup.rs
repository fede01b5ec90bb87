//! A job's settings for read-through, and its `backup`.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::duration;
use super::each::Variables;
use super::section::{Section, Value, text, whole};
use crate::model::{
    Backup, Dialect, Error, Expiry, Job, KeyQuery, Lookup, Result, Template, Twin, closest,
};

const SETTINGS: [&str; 4] = ["missing_ttl", "missing_value", "guard", "ranges"];

/// Without a valid `key`, what depends on it is passed over.
pub(super) fn read(
    section: &mut Section,
    key: Option<&Template>,
    dialect: Dialect,
    namespace: &str,
    variables: &Variables,
) -> Option<Lookup> {
    let query = section.optional("lookup", |value| {
        key.map(|key| {
            KeyQuery::parse(&variables.fill(text(value)?, dialect), dialect, key.columns())
        })
        .transpose()
    });
    let missing_ttl = section.optional("missing_ttl", duration::positive);
    let missing_value = section.optional("missing_value", |value| text(value).map(str::to_owned));
    let guard = section.optional("guard", |value| text(value).map(str::to_owned));
    let ranges =
        section.optional("ranges", |value| key.map_or(Ok(Vec::new()), |key| ranges(value, key)));
    for setting in SETTINGS.into_iter().filter(|it| section.has(it) && !section.has("lookup")) {
        let help = "add lookup = \"select … where id = :id\", or remove it";
        section.error(setting, Error::permanent("is only for jobs with a `lookup`").help(help));
    }
    Some(Lookup {
        query: query??,
        missing: Twin::behind(&format!("{namespace}:missing:"), key?),
        missing_ttl: missing_ttl.unwrap_or(Duration::from_secs(60)),
        missing_value,
        guard,
        ranges: ranges.unwrap_or_default(),
    })
}

fn ranges(value: &Value, key: &Template) -> Result<Vec<(usize, RangeInclusive<i64>)>> {
    let wrong =
        |why: &str| Error::permanent(why).help("write it as in { id = { min = 1, max = 999999 } }");
    let mut all = Vec::new();
    for (name, bounds) in value.as_table().ok_or_else(|| wrong("is not a table"))? {
        let name = name.get_ref();
        let column = key.columns().iter().position(|column| column.eq_ignore_ascii_case(name));
        let column =
            column.ok_or_else(|| wrong(&format!("names `{name}`, which is no column of `key`")))?;
        let (mut min, mut max) = (i64::MIN, i64::MAX);
        for (end, bound) in
            bounds.get_ref().as_table().ok_or_else(|| wrong("has no table for a column"))?
        {
            let bound = whole(bound.get_ref(), i64::MIN..=i64::MAX)
                .map_err(|_| wrong("has a bound that is no whole number"));
            match &**end.get_ref() {
                "min" => min = bound?,
                "max" => max = bound?,
                other => {
                    return Err(wrong(&format!("has `{other}`, which is neither `min` nor `max`")));
                }
            }
        }
        if min > max {
            return Err(wrong(&format!("has a `min` above its `max` for `{name}`")));
        }
        all.push((column, min..=max));
    }
    Ok(all)
}

/// `parse_key` is what reads the job's own `key`.
pub(super) fn backup(
    section: &mut Section,
    key: Option<&Template>,
    expiry: Option<Expiry>,
    parse_key: impl Fn(&Value) -> Result<Template>,
) -> Option<Backup> {
    let read = |section: &mut Section| {
        let twin = section.required("key", "\"stale:product:{id}\"", |value| {
            let (twin, Some(key)) = (parse_key(value)?, key) else { return Ok(None) };
            Twin::new(key, twin).filter(|twin| twin.template() != key).map(Some).ok_or_else(|| {
                Error::permanent("must be the job's key with another beginning or end")
                    .help(format!("write \"stale:{key}\""))
            })
        });
        let ttl = section.required("ttl", "\"7d\"", |value| {
            let ttl = duration::positive(value)?;
            match expiry.and_then(Expiry::shortest) {
                Some(own) if ttl <= own => {
                    Err(Error::permanent("is no longer than the job's").help("lengthen it"))
                }
                _ => Ok(ttl),
            }
        });
        Some(Backup { key: twin??, expiry: Expiry::After { ttl: ttl?, jitter: ttl? / 10 } })
    };
    section.child("backup", read).flatten()
}

/// What is wrong with the `guard` of `job`, if anything.
pub(super) fn check_guard(job: &Job, jobs: &[(String, Option<Job>)]) -> Option<Error> {
    let guard = job.lookup.as_ref()?.guard.as_ref()?;
    let filter = jobs.iter().find(|(name, _)| name == guard).and_then(|(_, job)| job.as_ref());
    if let Some(filter) = filter.filter(|other| other.filter.is_some()) {
        let (key, bare) = (job.key.to_string(), [String::new(), String::new()]);
        let item = job
            .key
            .literals()
            .get(1..job.key.columns().len())
            .map(|inner| [&bare[..1], inner, &bare[1..]].concat());
        let wanted =
            key.find('{').zip(key.rfind('}')).map_or("", |(first, last)| &key[first..=last]);
        let error = Error::permanent(format!(
            "the items of its guard `{guard}` are not of the form {wanted}, so it would deny every key"
        ));
        return (item.as_deref() != Some(filter.value.as_ref().map_or(&bare, Template::literals)))
            .then(|| error.help(format!("set value = \"{wanted}\" in that job")));
    }
    let is_filter = |job: &Option<Job>| job.as_ref().is_none_or(|job| job.filter.is_some());
    let mut filters = jobs.iter().filter(|(_, job)| is_filter(job)).map(|(name, _)| name.as_str());
    let help = match closest(guard, filters.clone()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => "name a job with type = \"bloom\"".into(),
    };
    let error = Error::permanent(format!("`guard` names `{guard}`, which is no bloom job"));
    (!filters.any(|name| name == guard)).then(|| error.help(help))
}
