//! One `[jobs.NAME]` table, and the rules that tie its settings to each other and to other jobs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::section::{Section, Value, flag, text, texts, whole};
use super::{
    CacheConfig, Database, Level, Location, MemcachedPool, SourceConfig, duration, filter, lookup,
    schedule, tracking,
};
use crate::model::{
    Dialect, Error, Expiry, HoldFor, Job, KeyType, Query, Renderer, Result, Template, Time,
    closest, same_columns,
};

const DEFAULT_HOLD: Duration = Duration::from_secs(5 * 60);
/// Without a limit, one half-open connection would stop a job for good.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// Sources or caches by name. One with a mistake of its own is `None`, and can still be named.
type Named<T> = [(String, Option<T>)];

/// For each job that has several caches, the name and the address of each but the first.
type OtherCaches = HashMap<String, Vec<(String, String)>>;

pub(super) struct Reader<'a> {
    sources: &'a Named<SourceConfig>,
    caches: &'a Named<CacheConfig>,
    namespace: &'a str,
    schedules: schedule::Reader,
    /// The job that makes each shape of key in each cache.
    shapes: HashMap<(String, Vec<String>), (String, Location)>,
    other_caches: OtherCaches,
}

impl<'a> Reader<'a> {
    pub fn new(
        sources: &'a Named<SourceConfig>,
        caches: &'a Named<CacheConfig>,
        namespace: &'a str,
        now: Time,
    ) -> Self {
        Self {
            sources,
            caches,
            namespace,
            schedules: schedule::Reader::new(now),
            shapes: HashMap::new(),
            other_caches: HashMap::new(),
        }
    }

    pub fn into_other_caches(self) -> OtherCaches {
        self.other_caches
    }

    pub fn read(&mut self, name: &str, section: &mut Section) -> Option<Job> {
        let source = choose(section, "source", self.sources).first().copied();
        let caches = choose(section, "caches", self.caches);
        let places = Vec::from_iter(caches.iter().map(|(name, config)| {
            (
                name.clone(),
                config.as_ref().map_or_else(|| name.clone(), |config| config.identity(name)),
            )
        }));
        let (cache, cache_address) = places.first().cloned().unwrap_or_default();
        let database =
            source.and_then(|(_, config)| config.as_ref()).map(|config| &config.database);
        let dialect = database.map_or(Dialect::Postgres, Database::dialect);
        let query = section.required("query", "\"select id, name from products\"", |value| {
            Query::parse(text(value)?, dialect)
        });
        let key = section.required("key", "\"product:{id}\"", |value| self.key(value));
        let kind = if section.has("type") { None } else { Some(Type::Keys(KeyType::String)) };
        let kind = section.optional("type", parse_type).or(kind);
        let filter = Some(filter::read(section)).filter(|_| kind == Some(Type::Bloom));
        let value = section.optional("value", |value| text(value)?.parse());
        let score = section.optional("score", column);
        let omit = section.optional("omit", texts).unwrap_or_default();
        let tags =
            section.optional("tags", |value| texts(value)?.iter().map(|tag| tag.parse()).collect());
        let expiry = expiry(section, filter.is_some());
        let lookup = lookup::read(section, key.as_ref(), dialect, self.namespace);
        let backup = lookup::backup(section, key.as_ref(), expiry, |value| self.key(value));
        let method = tracking::read(section, dialect);
        let (schedule, peaks, zone) = self.schedules.read(section, expiry);
        let priority = section.optional("priority", |value| whole(value, -1_000_000..=1_000_000));
        let after = section.optional("after", texts).unwrap_or_default();
        let stale_if_error = section.optional("stale_if_error", duration::any);
        let timeout = section.optional("timeout", duration::positive).unwrap_or(DEFAULT_TIMEOUT);
        let prune = section.optional("prune", flag).unwrap_or(true);
        let hold =
            section.optional("hold", |value| duration::or_word("manual", duration::any, value));
        let hold = hold.unwrap_or(Some(DEFAULT_HOLD)).map_or(HoldFor::Manual, HoldFor::Time);

        if let Some(kind) = kind {
            check_type(section, kind);
        }
        warn_of_slips(section, key.as_ref(), value.as_ref());
        filter.zip(key.as_ref()).inspect(|(_, key)| filter::check_key(section, key));
        if filter.is_some_and(|filter| filter.grace >= timeout) {
            let error = Error::permanent(
                "is not longer than `grace`, which a rebuild may have to wait out",
            );
            section.error("timeout", error.help("raise it, or lower `grace`"));
        }
        for (index, (cache, address)) in places.iter().enumerate() {
            if let Some((twin, _)) = places[..index].iter().find(|(_, other)| other == address) {
                let error =
                    Error::permanent(format!("names one cache twice, as `{twin}` and `{cache}`"));
                section.error("caches", error.help("keep one"));
            }
            let shapes = key
                .iter()
                .map(|key| ("key", key))
                .chain(backup.iter().map(|it| ("backup", it.key.template())));
            shapes.for_each(|(setting, key)| {
                self.claim_shape(section, setting, name, address.clone(), key)
            });
        }
        self.other_caches
            .extend((places.len() > 1).then(|| (name.to_owned(), places[1..].to_vec())));

        // A mistake elsewhere must not hide a missing column, so the job is put together from
        // whatever is valid. With any mistake, the catalog is refused all the same.
        let mut job = Job {
            name: name.to_owned(),
            family: name.to_owned(),
            copies: places.len(),
            source: source.map(|(name, _)| name.clone()).unwrap_or_default(),
            cache,
            source_address: database.map(Database::identity).unwrap_or_default(),
            cache_address,
            query: query?,
            key: key?,
            key_type: if let Some(Type::Keys(key_type)) = kind {
                key_type
            } else {
                KeyType::String
            },
            filter,
            lookup,
            backup,
            tracking: None,
            value,
            score,
            omit,
            tags: tags.unwrap_or_default(),
            expiry: expiry.unwrap_or(Expiry::Never),
            schedule,
            peaks,
            zone,
            priority: priority.unwrap_or(0),
            after,
            timeout,
            stale_if_error,
            prune,
            hold,
        };
        job.tracking = method.map(|method| tracking::settle(section, method, &job, dialect).into());
        for (name, _) in
            caches.iter().filter(|(_, config)| matches!(config, Some(CacheConfig::Memcached(_))))
        {
            MemcachedPool::check_job(section, name, &job);
        }
        if let Some(Err(mismatches)) = job.query.columns().map(|all| Renderer::bind(&job, all)) {
            for mismatch in mismatches {
                section.report(Level::Error, mismatch.setting, mismatch.error);
            }
        }
        let looked_up = job.lookup.as_ref().and_then(|lookup| lookup.query.blank().columns());
        if let Some(Err(error)) =
            job.query.columns().zip(looked_up).map(|(all, one)| same_columns(all, one))
        {
            section.report(Level::Error, "lookup", error);
        }
        Some(job)
    }

    fn key(&self, value: &Value) -> Result<Template> {
        let text = text(value)?;
        if text.is_empty() {
            return Err(Error::permanent("is empty").help("write one such as \"product:{id}\""));
        }
        if text.starts_with(&format!("{}:", self.namespace)) {
            return Err(Error::permanent(format!(
                "starts with `{}:`, like preheat's own keys",
                self.namespace
            ))
            .help("start it otherwise, or set another `namespace`"));
        }
        text.parse()
    }

    /// Two jobs with one shape of key would overwrite and prune each other's keys.
    fn claim_shape(
        &mut self,
        section: &Section,
        setting: &str,
        job: &str,
        cache: String,
        key: &Template,
    ) {
        let claim = (job.to_owned(), section.location(setting));
        let (owner, at) = self.shapes.entry((cache, key.literals().to_vec())).or_insert(claim);
        if owner != job {
            let error = Error::permanent(format!("has the same shape as the key of job `{owner}`"));
            section.error(
                setting,
                error.help(format!("give each job its own prefix; the other is at {at}")),
            );
        }
    }
}

/// Each of `jobs`, followed by a copy for each of its `other_caches`. A copy goes by those that
/// it comes `after` and is guarded by in its own cache, where they have one there.
pub(super) fn with_copies(jobs: Vec<Job>, other_caches: &OtherCaches) -> Vec<Arc<Job>> {
    let name_in = |job: &String, cache: &str| match other_caches.get(job) {
        Some(others) if others.iter().any(|(other, _)| other == cache) => Job::name_in(job, cache),
        _ => job.clone(),
    };
    let mut all = Vec::new();
    for job in jobs {
        let others = other_caches.get(&job.name).into_iter().flatten().cloned();
        let others = Vec::from_iter(others.map(|(cache, cache_address)| Job {
            cache,
            cache_address,
            ..job.clone()
        }));
        for mut copy in [job].into_iter().chain(others) {
            let guard = copy.lookup.iter_mut().filter_map(|lookup| lookup.guard.as_mut());
            guard
                .chain(&mut copy.after)
                .chain([&mut copy.name])
                .for_each(|name| *name = name_in(name, &copy.cache));
            all.push(Arc::new(copy));
        }
    }
    all
}

/// The source or the caches that `key` names, or the only one there is.
fn choose<'a, T>(
    section: &mut Section,
    key: &'static str,
    all: &'a Named<T>,
) -> Vec<&'a (String, Option<T>)> {
    let noun = key.trim_end_matches('s');
    let names = || all.iter().map(|(name, _)| name.as_str());
    let choices = || match all {
        [] => format!("add a [{noun}s.NAME] table with a `url`"),
        _ => format!("set `{key}` to one of {}", names().collect::<Vec<_>>().join(", ")),
    };
    let find = |name: &String| {
        all.iter().find(|(known, _)| known == name).ok_or_else(|| {
            let help = closest(name, names()).map(|known| format!("did you mean `{known}`?"));
            Error::permanent(format!("names `{name}`, which is not defined"))
                .help(help.unwrap_or_else(choices))
        })
    };
    let chosen = section.optional(key, |value| match &texts(value)?[..] {
        [] => Err(Error::permanent(format!("names no {noun}")).help(choices())),
        [_, _, ..] if noun == key => {
            Err(Error::permanent(format!("must name exactly one {noun}")).help(choices()))
        }
        named => named.iter().map(find).collect(),
    });
    match all {
        _ if section.has(key) => chosen.unwrap_or_default(),
        [only] => vec![only],
        _ => {
            section.report(
                Level::Error,
                key,
                Error::permanent(format!("it has no {noun}")).help(choices()),
            );
            Vec::new()
        }
    }
}

/// A filter need not say, and then never expires.
fn expiry(section: &mut Section, is_filter: bool) -> Option<Expiry> {
    if !is_filter {
        section.demand("ttl", "\"1h\", or \"never\"");
    }
    let ttl = section.optional("ttl", |value| {
        if value.as_integer().is_some_and(|number| matches!(number.as_str(), "-1" | "0")) {
            return Err(Error::permanent("is not a duration")
                .help("for keys that do not expire, write \"never\""));
        }
        duration::or_word("never", duration::positive, value)
    });
    let ttl = ttl.or((is_filter && !section.has("ttl")).then_some(None));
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

/// Points out templates that are valid, and hardly what was meant.
fn warn_of_slips(section: &Section, key: Option<&Template>, value: Option<&Template>) {
    let warn = |setting, message: &str, help: String| {
        section.report(Level::Warning, setting, Error::permanent(message).help(help))
    };
    if key.is_some_and(|key| {
        key.literals().iter().zip(key.columns()).any(|(before, _)| before.ends_with('$'))
    }) {
        warn(
            "key",
            "`key` has a `$` before a column, which stays in every key",
            "a column is {name}, without the $".into(),
        );
    }
    if let Some(word) = value.filter(|value| value.columns().is_empty()).map(Template::prefix)
        && word.starts_with(char::is_alphabetic)
    {
        warn(
            "value",
            "`value` names no column, so it is the same text for every row",
            format!("for a column, write {{{word}}}"),
        );
    }
}

/// A job's `type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Keys(KeyType),
    Bloom,
}

/// Refuses the settings that a job of this `kind` would ignore, and asks for those that it needs.
fn check_type(section: &Section, kind: Type) {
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
    if kind == Type::Keys(KeyType::Hash) {
        refuse(&["value"], "is not for hashes", "choose the fields in the query, or with `omit`");
    } else if section.has("value") {
        refuse(&["omit"], "does nothing beside `value`", "keep one");
    }
    if kind != Type::Keys(KeyType::String) {
        refuse(&["missing_value"], "is only for strings", "remove it");
    }
}

fn parse_type(value: &Value) -> Result<Type> {
    let typed = text(value)?.trim();
    let mut all = KeyType::ALL
        .map(|it| (it.name(), Type::Keys(it)))
        .into_iter()
        .chain([("bloom", Type::Bloom)]);
    let names = Vec::from_iter(all.clone().map(|(name, _)| name)).join(", ");
    all.find_map(|(name, kind)| name.eq_ignore_ascii_case(typed).then_some(kind)).ok_or_else(|| {
        Error::permanent(format!("is `{typed}`, which is no type"))
            .help(format!("the types are {names}"))
    })
}

/// A column's name, with or without the braces that it has in a template.
pub(super) fn column(value: &Value) -> Result<String> {
    Ok(text(value)?.trim().trim_start_matches('{').trim_end_matches('}').to_owned())
}
