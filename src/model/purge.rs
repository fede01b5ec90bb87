//! Purges: what was asked, what it means for each job, and which keys it covers.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashSet;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Error, Job, Result, Template, Time, url_tag, web_url};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Keys(Vec<String>),
    /// Literal text, not a pattern.
    Prefix(String),
    Job(String),
    Tags(Vec<String>),
    /// Pages of URL jobs: in their proxies, and the keys that their bodies are stored in.
    Urls(Vec<String>),
}

impl Selector {
    /// The most keys or tags in one purge, and so the most keys that one is read again by.
    pub const LIMIT: usize = 10_000;

    /// The one selector among those that a request can give.
    pub fn one_of(given: [Option<Self>; 5]) -> Result<Self> {
        let mut given = given.into_iter().flatten();
        let (Some(selector), None) = (given.next(), given.next()) else {
            return Err(Error::permanent(
                "a purge takes exactly one of keys, a prefix, a job, tags and URLs",
            ));
        };
        let words = selector.words();
        if words.is_empty() || words.iter().any(String::is_empty) {
            return Err(Error::permanent(format!(
                "the {} to purge must not be empty",
                selector.kind()
            )));
        }
        if words.len() > Self::LIMIT {
            let message = format!("a purge takes at most {} {}", Self::LIMIT, selector.kind());
            return Err(Error::permanent(message).help("send several, or purge by prefix"));
        }
        let Self::Urls(urls) = selector else { return Ok(selector) };
        let spelled = |url: &String| {
            web_url(url, None)
                .map(String::from)
                .map_err(|error| error.after(format_args!("`{url:.200}`")))
        };
        urls.iter().map(spelled).collect::<Result<_>>().map(Self::Urls)
    }

    /// The tags that it goes by in the ledgers.
    pub fn tags(&self) -> Vec<Vec<u8>> {
        match self {
            Self::Tags(tags) => tags.iter().map(|tag| tag.clone().into_bytes()).collect(),
            Self::Urls(urls) => urls.iter().map(|url| url_tag(url.as_bytes())).collect(),
            Self::Keys(_) | Self::Prefix(_) | Self::Job(_) => Vec::new(),
        }
    }

    /// The prefix, if it is one of URLs. That has to name a scheme, or a purge of some keys could
    /// empty a CDN by chance.
    pub fn url_prefix(&self) -> Option<&str> {
        match self {
            Self::Prefix(prefix) if prefix.contains("://") => Some(prefix),
            _ => None,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Keys(_) => "keys",
            Self::Prefix(_) => "prefix",
            Self::Job(_) => "job",
            Self::Tags(_) => "tags",
            Self::Urls(_) => "urls",
        }
    }

    pub fn words(&self) -> &[String] {
        match self {
            Self::Keys(words) | Self::Tags(words) | Self::Urls(words) => words,
            Self::Prefix(word) | Self::Job(word) => std::slice::from_ref(word),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Delete the keys, and then have their jobs read them again.
    #[default]
    Delete,
    /// Replace the keys in place, and delete them only if that fails.
    Refresh,
}

/// Who asked for a purge or a control, and when.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Actor {
    #[schema(value_type = String, format = DateTime)]
    pub at: Time,
    pub role: Role,
    /// The client's IP address and port.
    pub address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Reader,
    /// `preheat purge --direct`.
    Direct,
    /// preheat itself: for a cache that went back to older data, or a `refresh` that took too long.
    Recovery,
}

/// A purge as the log keeps it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    #[serde(flatten)]
    pub selector: Selector,
    pub mode: Mode,
    #[serde(flatten)]
    pub actor: Actor,
    /// Of a purged job: the template that marks keys as its own although others wrote them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<Template>,
    /// What it took from each job, by the ledgers. A purge by keys needs no such list.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub taken: BTreeMap<String, Reach>,
    /// With this it is no purge, and asks the job of that name to read the keys. The log orders
    /// that with the job's other reads just as it does a purge.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errand: Option<(String, Errand)>,
    /// The daemon that logged it, and applies it for as long as it lives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub daemon: Option<i64>,
}

/// Why keys that were not purged are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    /// Readers have missed them.
    Load,
    /// Their rows have changed. For a filter, they are items to add.
    Change,
}

/// How much of a job a purge takes, and so how much is to be read again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    Keys(Vec<String>),
    /// Too much to read key by key.
    Most,
}

impl Purge {
    pub fn new(selector: Selector, mode: Mode, actor: Actor, template: Option<Template>) -> Self {
        Self { selector, mode, actor, template, taken: BTreeMap::new(), errand: None, daemon: None }
    }

    pub fn errand(errand: Errand, job: &str, keys: Vec<String>, at: Time) -> Self {
        let actor = Actor { at, role: Role::Reader, address: None };
        Self {
            errand: Some((job.to_owned(), errand)),
            ..Self::new(Selector::Keys(keys), Mode::Refresh, actor, None)
        }
    }

    pub fn reach(&self, job: &Job) -> Option<Reach> {
        if let Some((name, _)) = &self.errand {
            return (*name == job.name).then(|| Reach::Keys(self.selector.words().to_vec()));
        }
        let own = |keys: &[String]| {
            let own = keys.iter().filter(|key| job.could_make(key));
            Some(Vec::from_iter(own.cloned())).filter(|own| !own.is_empty()).map(Reach::Keys)
        };
        let reach = match &self.selector {
            Selector::Keys(keys) => own(keys),
            Selector::Urls(urls) if !job.has_cache() => own(urls),
            _ => self.taken.get(&job.name).cloned(),
        };
        // A filter is only ever built whole.
        reach.map(|reach| if job.filter.is_some() { Reach::Most } else { reach })
    }
}

/// The keys of one job that some purges cover. It may say yes to more keys, never to fewer.
#[derive(Debug, Default)]
pub struct Purged {
    keys: HashSet<Vec<u8>>,
    prefixes: HashSet<Vec<u8>>,
    prefix_lengths: BTreeSet<usize>,
    templates: Vec<Template>,
    tags: HashSet<Vec<u8>>,
    all: bool,
}

impl Purged {
    pub fn everything() -> Self {
        Self { all: true, ..Self::default() }
    }

    pub fn add(&mut self, purge: &Purge, job: &Job) {
        let reach = purge.reach(job);
        match &purge.selector {
            Selector::Keys(_) => self.all |= reach == Some(Reach::Most),
            Selector::Prefix(prefix) => {
                self.prefixes.insert(prefix.clone().into_bytes());
                self.prefix_lengths.insert(prefix.len());
                self.all |= job.pages.is_some()
                    && purge.selector.url_prefix().is_some()
                    && reach == Some(Reach::Most);
            }
            Selector::Job(name) => {
                self.all |= job.answers_to(name);
                let new = purge.template.clone().filter(|new| !self.templates.contains(new));
                self.templates.extend(new);
            }
            Selector::Tags(_) | Selector::Urls(_) => {
                self.tags.extend(purge.selector.tags());
                // A key may have had the tag in the cache, and lack it in the rows being read.
                self.all |= reach == Some(Reach::Most);
            }
        }
        if let Some(Reach::Keys(keys)) = reach {
            self.keys.extend(keys.into_iter().map(String::into_bytes));
        }
    }

    #[inline]
    pub fn covers(&self, key: &[u8]) -> bool {
        self.all
            || self.keys.contains(key)
            || self
                .prefix_lengths
                .range(..=key.len())
                .any(|&length| self.prefixes.contains(&key[..length]))
            || self.templates.iter().any(|template| template.claims(key))
    }

    pub fn covers_tag(&self, tag: &[u8]) -> bool {
        self.tags.contains(tag)
    }
}

/// A key with one of its tags, as the ledger keeps the pair: the framed tag, and then the key.
pub mod tagging {
    use super::super::words;

    pub fn join(tag: &[u8], key: &[u8], out: &mut Vec<u8>) {
        words::frame(tag, out);
        out.extend_from_slice(key);
    }

    /// The tag and the key.
    pub fn split(pair: &[u8]) -> (&[u8], &[u8]) {
        let tag = words::unframe(pair).next().unwrap_or_default();
        (tag, pair.get(size_of::<u32>() + tag.len()..).unwrap_or_default())
    }
}
