//! One `[jobs.NAME]` table, and the rules that tie its settings to each other and to other jobs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use url::Url;

use super::copies::OtherCaches;
use super::each::Variables;
use super::kind::{Type, check_type, parse_type};
use super::section::{Section, Value, flag, text, texts, whole};
use super::{
    CacheConfig, Endpoint, Level, Location, MemcachedPool, SourceConfig, duration, expiry, filter,
    input, lookup, pages, schedule, tracking,
};
use crate::model::{
    Dialect, Error, Expiry, HoldFor, HostLimits, Input, Job, KeyType, Renderer, Result, Template,
    Time, closest, host_of, same_columns,
};

const DEFAULT_HOLD: Duration = Duration::from_secs(5 * 60);
/// Without a limit, one half-open connection would stop a job for good.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// Sources or caches by name. One with a mistake of its own is `None`, and can still be named.
type Named<T> = [(String, Option<T>)];

/// What the jobs' tables say beside the jobs.
#[derive(Default)]
pub(super) struct Gathered {
    pub other_caches: OtherCaches,
    /// The hosts of sitemaps that no source is defined for, as sources.
    pub implied: HashMap<String, SourceConfig>,
    pub hosts: Vec<(String, HostLimits)>,
}

pub(super) struct Reader<'a> {
    sources: &'a Named<SourceConfig>,
    caches: &'a Named<CacheConfig>,
    namespace: &'a str,
    schedules: schedule::Reader,
    /// The job that makes each shape of key in each cache.
    shapes: HashMap<(String, Vec<String>), (String, Location)>,
    /// That of the main file, and that for preheat's own files.
    folders: [&'a Path; 2],
    gathered: Gathered,
}

impl<'a> Reader<'a> {
    pub fn new(
        sources: &'a Named<SourceConfig>,
        caches: &'a Named<CacheConfig>,
        namespace: &'a str,
        folders: [&'a Path; 2],
        now: Time,
    ) -> Self {
        Self {
            sources,
            caches,
            namespace,
            schedules: schedule::Reader::new(now),
            shapes: HashMap::new(),
            folders,
            gathered: Gathered::default(),
        }
    }

    pub fn finish(self) -> Gathered {
        self.gathered
    }

    pub fn read(&mut self, name: &str, section: &mut Section) -> Option<Job> {
        let usual = if section.has("sitemap") { Type::Url } else { Type::Keys(KeyType::String) };
        let kind = section.optional("type", parse_type).or((!section.has("type")).then_some(usual));
        let has_cache = kind != Some(Type::Url) || section.has("key");
        let sitemap = input::sitemap(section);
        let (source, config) = self.source(section, sitemap.as_ref()).unwrap_or_default();
        let endpoint = config.as_ref().map(|config| &config.endpoint);
        let (site, dialect) = (
            endpoint.and_then(Endpoint::site),
            endpoint.and_then(Endpoint::dialect).unwrap_or(Dialect::Postgres),
        );
        let makes_requests =
            kind.is_none_or(|kind| kind == Type::Url) || endpoint.is_none() || site.is_some();
        let mut requests = input::Requests::read(section, self.folders[0], makes_requests);
        let variables = Variables::read(section);
        variables.warn_if_unused(section, dialect, |value| {
            endpoint.is_none() || source.contains(value) && self.sources.len() > 1
        });
        let input = input::read(section, endpoint, sitemap, &mut requests, &variables);
        let pages = (kind == Some(Type::Url))
            .then(|| pages::read(section, self.folders[0], site, input.as_ref(), &requests));
        section.pass_over(&pages::SETTINGS);
        let (pages, hosts) = pages.flatten().unzip();
        let asked = if let Some(Input::Json(json)) = &input {
            json.access.hosts().collect()
        } else {
            Vec::new()
        };
        let own = || asked.iter().map(|host| (host.to_string(), requests.terms.limits)).collect();
        self.gathered.hosts.extend(hosts.unwrap_or_else(own));

        section.pass_over(&["caches"]);
        let caches = if has_cache { choose(section, "caches", self.caches) } else { Vec::new() };
        let places = Vec::from_iter(caches.iter().map(|(name, config)| {
            (
                name.clone(),
                config.as_ref().map_or_else(|| name.clone(), |config| config.identity(name)),
            )
        }));
        let proxy = || (Job::proxy_of(name), Job::proxy_of(name));
        let (cache, cache_address) =
            if has_cache { places.first().cloned().unwrap_or_default() } else { proxy() };
        let key = match has_cache {
            true => section.required("key", "\"product:{id}\"", |value| self.key(value)),
            false => pages.as_ref().map(|pages| pages.shape.clone()),
        };
        let filter = Some(filter::read(section)).filter(|_| kind == Some(Type::Bloom));
        let value = section.optional("value", |value| text(value)?.parse());
        let score = section.optional("score", column);
        let omit = section.optional("omit", texts).unwrap_or_default();
        let tags =
            section.optional("tags", |value| texts(value)?.iter().map(|tag| tag.parse()).collect());
        let expiry = expiry::read(section, filter.is_some() || !has_cache);
        let lookup = lookup::read(section, key.as_ref(), dialect, self.namespace, &variables);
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
        self.gathered
            .other_caches
            .extend((places.len() > 1).then(|| (name.to_owned(), places[1..].to_vec())));

        // A mistake elsewhere must not hide a missing column, so the job is put together from
        // whatever is valid. With any mistake, the catalog is refused all the same.
        let mut job = Job {
            name: name.to_owned(),
            family: name.to_owned(),
            copies: places.len().max(1),
            source,
            cache,
            source_address: endpoint.map(Endpoint::identity).unwrap_or_default(),
            cache_address,
            input: input?,
            pages: if kind == Some(Type::Url) { Some(pages?.into()) } else { None },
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
        input::settle(&mut job, copies_folder(self.folders[1], name));
        job.tracking = method
            .zip(job.input.query())
            .map(|(method, query)| tracking::settle(section, method, &job, query, dialect).into());
        let columns = job.input.columns();
        for (name, _) in
            caches.iter().filter(|(_, config)| matches!(config, Some(CacheConfig::Memcached(_))))
        {
            MemcachedPool::check_job(section, name, &job);
        }
        if let Some(Err(mismatches)) = columns.as_ref().map(|all| Renderer::bind(&job, all)) {
            for mismatch in mismatches {
                section.report(Level::Error, mismatch.setting, mismatch.error);
            }
        }
        let looked_up = job.lookup.as_ref().and_then(|lookup| lookup.query.blank().columns());
        if let Some(Err(error)) =
            columns.as_ref().zip(looked_up).map(|(all, one)| same_columns(all, one))
        {
            section.report(Level::Error, "lookup", error);
        }
        Some(job)
    }

    /// The job's source, with its settings if those are valid. A sitemap's URL is enough to tell.
    fn source(
        &mut self,
        section: &mut Section,
        sitemap: Option<&Result<Url, String>>,
    ) -> Option<(String, Option<SourceConfig>)> {
        let url = match sitemap {
            _ if section.has("source") || !section.has("sitemap") => None,
            Some(typed) => typed.as_ref().ok(),
            None => return None,
        };
        let Some(url) = url else { return choose(section, "source", self.sources).pop().cloned() };
        let is_there = |config: &SourceConfig| {
            config.endpoint.site().is_some_and(|site| host_of(&site.url) == host_of(url))
        };
        let defined = self.sources.iter().find(|(_, config)| config.as_ref().is_some_and(is_there));
        defined.cloned().or_else(|| {
            let (name, config) =
                (url.origin().ascii_serialization(), SourceConfig::implied_by(url)?);
            self.gathered.implied.insert(name.clone(), config.clone());
            Some((name, Some(config)))
        })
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

pub(super) fn copies_folder(own_folder: &Path, job: &str) -> PathBuf {
    own_folder.join("pages").join(format!("{job}.d"))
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

/// A column's name, with or without the braces that it has in a template.
pub(super) fn column(value: &Value) -> Result<String> {
    Ok(text(value)?.trim().trim_start_matches('{').trim_end_matches('}').to_owned())
}
