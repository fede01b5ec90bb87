//! A job: what the cache should hold, and when to make sure of it.

use std::sync::Arc;
use std::time::Duration;

use chrono_tz::Tz;

use super::{
    Backup, Cursor, Expiry, Filter, Followed, HoldFor, Input, Lookup, Method, Pages, Peak, Place,
    Schedule, Span, TableName, Template, Time, Tracking, Twin,
};

#[derive(Clone, Debug)]
pub struct Job {
    /// A job with several caches is a copy for each, with a lease, a ledger and runs of its own.
    /// The first has the job's name, and the others are called as in `products@eu`.
    pub name: String,
    /// The name in the configuration, and how many copies have it.
    pub family: String,
    pub copies: usize,
    pub source: String,
    pub cache: String,
    /// Which database and which server those names stand for, without any secret.
    pub source_address: String,
    pub cache_address: String,
    pub input: Input,
    /// With it, this is a URL job.
    pub pages: Option<Arc<Pages>>,
    pub key: Template,
    pub key_type: KeyType,
    /// A string's bytes or a member. Without it, the row as a JSON object.
    pub value: Option<Template>,
    /// The score column. A sorted set has one, and no other type does.
    pub score: Option<String>,
    pub omit: Vec<String>,
    pub tags: Vec<Template>,
    /// With it, the job's one key is a Bloom filter, and `value` says what its items are.
    pub filter: Option<Filter>,
    pub lookup: Option<Lookup>,
    pub backup: Option<Backup>,
    pub tracking: Option<Box<Tracking>>,
    pub expiry: Expiry,
    pub schedule: Schedule,
    pub peaks: Vec<Peak>,
    pub zone: Tz,
    /// At least that of every job that comes after it.
    pub priority: i64,
    /// The jobs that it waits for, when they are due or running too.
    pub after: Vec<String>,
    pub timeout: Duration,
    /// How far past their expiry its keys are kept, while it cannot run.
    pub stale_if_error: Option<Duration>,
    pub prune: bool,
    pub hold: HoldFor,
}

impl Job {
    /// The name of the copy of `family` for a `cache` that is not its first.
    pub fn name_in(family: &str, cache: &str) -> String {
        format!("{family}@{cache}")
    }

    /// The job that the copy with this `name` is of.
    pub fn family_of(name: &str) -> &str {
        name.split_once('@').map_or(name, |(family, _)| family)
    }

    /// What stands for the proxy of `family` among the caches that a purge is pending for.
    pub fn proxy_of(family: &str) -> String {
        format!("proxy:{family}")
    }

    pub fn is_proxy(cache: &str) -> bool {
        cache.starts_with("proxy:")
    }

    /// Otherwise it only warms a proxy, which its `cache` is named after.
    pub fn has_cache(&self) -> bool {
        !Self::is_proxy(&self.cache)
    }

    /// Whether its ledger has tags. A page that is stored has its URL for one.
    pub fn is_tagged(&self) -> bool {
        !self.tags.is_empty() || self.stores_pages()
    }

    pub fn stores_pages(&self) -> bool {
        self.pages.as_ref().is_some_and(|pages| pages.is_stored)
    }

    pub fn could_make(&self, key: &str) -> bool {
        match self.pages.as_ref().filter(|_| !self.has_cache()) {
            Some(pages) => pages.could_make(key),
            None => self.key.could_make(key.as_bytes()),
        }
    }

    /// Its `type`.
    pub fn type_name(&self) -> &'static str {
        match (&self.filter, &self.pages) {
            (Some(_), _) => "bloom",
            (_, Some(_)) => "url",
            _ => self.key_type.name(),
        }
    }

    pub fn is_first_copy(&self) -> bool {
        self.name == self.family
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.family == name
    }

    pub fn place(&self) -> Place {
        Place {
            cache: self.cache.clone(),
            address: self.cache_address.clone(),
            key: self.key.clone(),
            backup: self.backup_key().cloned(),
        }
    }

    pub fn backup_key(&self) -> Option<&Twin> {
        self.backup.as_ref().map(|backup| &backup.key)
    }

    /// The tables in its `follow`.
    pub fn followed(&self) -> &[Followed] {
        match self.tracking.as_deref() {
            Some(Tracking { method: Method::Follow { tables, .. }, .. }) => tables,
            _ => &[],
        }
    }

    pub fn cursor(&self) -> Option<&Cursor> {
        match self.tracking.as_deref() {
            Some(Tracking { method: Method::Cursor(cursor), .. }) => Some(cursor),
            _ => None,
        }
    }

    /// What the query reads beside the tables that it follows.
    pub fn unfollowed(&self) -> &[TableName] {
        match self.tracking.as_deref() {
            Some(Tracking { method: Method::Follow { others, .. }, .. }) => others,
            _ => &[],
        }
    }

    pub fn span(&self) -> Option<Span> {
        self.tracking.as_ref().map(|tracking| tracking.span)
    }

    /// What goes when one of its keys is purged.
    pub fn twins(&self) -> impl Iterator<Item = &Twin> {
        self.backup
            .iter()
            .map(|backup| &backup.key)
            .chain(self.lookup.iter().map(|lookup| &lookup.missing))
    }

    /// The longest time from one start to the next, if it runs at an interval.
    pub fn interval(&self) -> Option<Duration> {
        match self.schedule {
            Schedule::Every(every) => Some(every),
            Schedule::AsNeeded => self.expiry.shortest().map(|ttl| ttl * 3 / 4),
            Schedule::Cron(_) | Schedule::Peaks => None,
        }
    }

    /// Until when its peaks need the keys that are written `now`. `lead` is that by past runs.
    pub fn end_to_outlive(&self, now: Time, lead: Duration) -> Option<Time> {
        self.peaks.iter().filter_map(|peak| peak.end_to_outlive(now, lead)).max()
    }

    /// Whether `key` is more likely this job's than `other`'s, in the same cache.
    pub fn outbids(&self, other: &Self, key: &[u8]) -> bool {
        self.cache_address == other.cache_address
            && self.key.could_make(key)
            && (self.key.fixed_length() > other.key.fixed_length() || !other.key.could_make(key))
    }

    /// Changes with any setting that decides what the cache holds, so an edited job is due.
    pub fn fingerprint(&self) -> u64 {
        let lifetime = match self.expiry {
            Expiry::Never => None,
            Expiry::After { ttl, jitter } => Some((ttl, jitter)),
        };
        let settings = serde_json::json!([
            self.source_address,
            self.cache_address,
            self.input.identity(),
            self.pages.as_deref().map(Pages::identity),
            self.key.to_string(),
            self.key_type.name(),
            self.value.as_ref().map(Template::to_string),
            self.score,
            self.omit,
            self.tags,
            lifetime,
            self.prune,
            self.filter,
            self.lookup.as_ref().map(|lookup| lookup.query.sql()),
            self.backup.as_ref().map(|backup| (&backup.key, backup.expiry.shortest())),
        ]);
        xxhash_rust::xxh3::xxh3_64(settings.to_string().as_bytes())
    }
}

/// A job's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyType {
    String,
    Hash,
    Array,
    Set,
    Zset,
    List,
}

impl KeyType {
    pub const ALL: [Self; 6] =
        [Self::String, Self::Hash, Self::Array, Self::Set, Self::Zset, Self::List];

    pub fn name(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Hash => "hash",
            Self::Array => "array",
            Self::Set => "set",
            Self::Zset => "zset",
            Self::List => "list",
        }
    }

    /// Whether a key gathers any number of rows, and not exactly one.
    pub fn is_collection(self) -> bool {
        !matches!(self, Self::String | Self::Hash)
    }

    /// Whether the order of a key's rows decides its value.
    pub fn is_ordered(self) -> bool {
        matches!(self, Self::Array | Self::List | Self::Zset)
    }

    pub fn stored_as(self) -> RedisType {
        match self {
            Self::String | Self::Array => RedisType::String,
            Self::Hash => RedisType::Hash,
            Self::Set => RedisType::Set,
            Self::Zset => RedisType::Zset,
            Self::List => RedisType::List,
        }
    }
}

/// The type of a key as the cache knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedisType {
    String,
    Hash,
    Set,
    Zset,
    List,
}

impl RedisType {
    /// How many of an entry's parts make one field or member.
    pub fn stride(self) -> usize {
        match self {
            Self::Hash | Self::Zset => 2,
            Self::String | Self::Set | Self::List => 1,
        }
    }
}

#[cfg(test)]
impl Job {
    /// A job of one key, for tests to vary.
    pub fn example(schedule: Schedule, expiry: Expiry) -> Self {
        Self {
            name: "job".into(),
            family: "job".into(),
            copies: 1,
            source: "source".into(),
            cache: "cache".into(),
            source_address: String::new(),
            cache_address: String::new(),
            input: Input::Sql(super::Query::parse("select 1", super::Dialect::Sqlite).unwrap()),
            pages: None,
            key: "key".parse().unwrap(),
            key_type: KeyType::String,
            value: None,
            score: None,
            omit: Vec::new(),
            tags: Vec::new(),
            filter: None,
            lookup: None,
            backup: None,
            tracking: None,
            expiry,
            schedule,
            peaks: Vec::new(),
            zone: Tz::UTC,
            priority: 0,
            after: Vec::new(),
            timeout: Duration::from_secs(60),
            stale_if_error: None,
            prune: true,
            hold: HoldFor::Time(Duration::from_secs(5 * 60)),
        }
    }
}
