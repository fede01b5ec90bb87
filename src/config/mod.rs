//! From TOML files to a validated [`Catalog`].
//!
//! Loading never stops at a mistake: it notes a [`Problem`] and goes on, so that one `check`
//! shows them all.

mod admin;
mod cache;
mod copies;
mod duration;
mod each;
mod endpoint;
mod expiry;
mod file;
mod filter;
mod input;
mod job;
mod kind;
mod lookup;
mod order;
mod pages;
mod problem;
pub mod reference;
mod schedule;
mod secret;
mod section;
mod tracking;
mod web;
mod webhook;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use admin::{AdminConfig, Identity, Token};
pub use cache::{CacheConfig, Hashing, HostPort, MemcachedPool, Sentinels};
pub use duration::parse as parse_duration;
pub use endpoint::{Address, Endpoint, Limits, Login, Server, SourceConfig, StateConfig};
pub use file::locate;
pub use problem::{Level, Location, Problem};
pub use schedule::parse_time;
pub use webhook::WebhookConfig;

use crate::model::{Error, HostLimits, Job, Proxy, Result, Time, Twin, host_of};
use file::File;
use problem::Problems;
use section::{Section, count, text};

/// Everything that the configuration says.
#[derive(Debug)]
pub struct Catalog {
    /// The main file.
    pub path: PathBuf,
    pub state: StateConfig,
    /// Starts every key of preheat's own.
    pub namespace: String,
    pub max_concurrent_runs: usize,
    pub admin: AdminConfig,
    pub sources: BTreeMap<String, SourceConfig>,
    pub caches: BTreeMap<String, CacheConfig>,
    /// The web hosts for which a source or a job sets limits.
    pub hosts: BTreeMap<String, HostLimits>,
    pub webhooks: BTreeMap<String, WebhookConfig>,
    /// In the order of their files. One with several caches is here as a copy for each.
    pub jobs: Vec<Arc<Job>>,
    pub warnings: Vec<Problem>,
    /// Where each setting stands, by its dotted path.
    locations: HashMap<String, Location>,
}

impl Catalog {
    /// Reads the main file at `path` and the files in `jobs/` beside it.
    pub fn load(path: &Path, now: Time) -> Result<Self, Vec<Problem>> {
        let problems = Problems::default();
        let folder = path.parent().unwrap_or(Path::new(""));
        let files = File::read_all(path, &problems);
        let mut documents: Vec<_> =
            files.iter().map(|file| (file, file.parse(&problems))).collect();
        for (file, table) in &mut documents {
            table.iter_mut().for_each(|table| each::expand(file, table, &problems));
        }
        let mut tops: Vec<_> = documents
            .iter()
            .filter_map(|(file, table)| Some(Section::top(file, table.as_ref()?, &problems)))
            .collect();
        // Without the main file, every job would also be reported for its missing source.
        if !matches!(documents.first(), Some((_, Some(_)))) {
            return Err(problems.into_sorted());
        }

        let main = &mut tops[0];
        let state = StateConfig::read(main, folder);
        let namespace = main.optional("namespace", namespace).unwrap_or_else(|| "preheat".into());
        let max_concurrent_runs = main.optional("max_concurrent_runs", count).unwrap_or(8);
        let own_folder = state.folder(folder);
        let admin = AdminConfig::read(main, folder, &state);

        let sources = Section::each(&mut tops, "sources", |_, s| SourceConfig::read(s, folder));
        let caches = Section::each(&mut tops, "caches", |_, s| CacheConfig::read(s, folder));
        let webhooks = Section::each(&mut tops, "webhooks", |_, s| WebhookConfig::read(s, folder));
        let mut reader =
            job::Reader::new(&sources, &caches, &namespace, [folder, &own_folder], now);
        let mut jobs = Section::each(&mut tops, "jobs", |name, section| reader.read(name, section));
        let job::Gathered { other_caches, implied, mut hosts } = reader.finish();
        let sources = BTreeMap::from_iter(implied.into_iter().chain(valid(sources)));
        let sites = sources.values().filter_map(|source| source.endpoint.site());
        hosts.extend(sites.map(|site| (host_of(&site.url).to_owned(), site.terms.limits)));
        if jobs.is_empty() && problems.is_empty() {
            let error = Error::permanent("no job is defined")
                .help("add a [jobs.NAME] table here, or in a .toml file in jobs/ beside this one");
            problems.add(Problem::new(Level::Warning, error, None));
        }
        tops.into_iter().for_each(Section::finish);

        let (locations, names) =
            (problems.take_locations(), Vec::from_iter(jobs.iter().map(|(name, _)| name.clone())));
        for job in jobs.iter().filter_map(|(_, job)| job.as_ref()) {
            if let Some(error) = lookup::check_guard(job, &jobs) {
                let location = locations.get(&format!("jobs.{}.guard", job.name)).cloned();
                problems.error(error.within(format_args!("job `{}`", job.name)), location);
            }
        }
        let mut readable: Vec<_> = jobs.iter_mut().filter_map(|(_, job)| job.as_mut()).collect();
        for (job, error) in order::settle(&mut readable, &names) {
            let location = locations.get(&format!("jobs.{job}.after")).cloned();
            problems.error(error.within(format_args!("job `{job}`")), location);
        }
        let warnings = problems.into_sorted();
        if warnings.iter().any(|problem| problem.level == Level::Error) {
            return Err(warnings);
        }
        Ok(Self {
            path: path.to_owned(),
            state,
            namespace,
            max_concurrent_runs,
            admin,
            webhooks: valid(webhooks).collect(),
            sources,
            hosts: hosts.into_iter().fold(BTreeMap::new(), |mut all, (host, limits)| {
                all.entry(host).and_modify(|known| *known = limits.and(*known)).or_insert(limits);
                all
            }),
            caches: valid(caches).collect(),
            jobs: copies::add(valid(jobs).map(|(_, job)| job).collect(), &other_caches),
            warnings,
            locations,
        })
    }

    /// The settings that differ from those of a daemon's `running` catalog, and that it cannot change.
    pub fn needs_restart(&self, running: &Self) -> Vec<Problem> {
        let settings = [
            ("state", self.state == running.state),
            ("namespace", self.namespace == running.namespace),
            ("admin.listen", self.admin.listen == running.admin.listen),
        ];
        let problem = |(path, _)| {
            let error = Error::permanent(format!("`{path}` cannot change while the daemon runs"));
            Problem::new(Level::Error, error.help("restart it"), self.location(path))
        };
        settings.into_iter().filter(|(_, is_same)| !is_same).map(problem).collect()
    }

    /// For a daemon. It has no more use for the locations, which take more memory than the jobs do.
    /// And the jobs lie scattered among what the parser has freed, while copies lie together.
    #[must_use]
    pub fn compact(mut self) -> Self {
        self.locations = HashMap::new();
        self.jobs = self.jobs.iter().map(|job| Arc::new(Job::clone(job))).collect();
        self
    }

    pub fn job(&self, name: &str) -> Option<&Arc<Job>> {
        self.jobs.iter().find(|job| job.name == name)
    }

    /// The copies that `name` stands for: all of a job's, or by its own name just one.
    pub fn copies<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Job>> + Clone {
        self.jobs.iter().filter(move |job| job.answers_to(name))
    }

    /// Each job once, as its copy for its first cache.
    pub fn first_copies(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.iter().filter(|job| job.is_first_copy())
    }

    pub fn proxies(&self) -> impl Iterator<Item = Proxy<'_>> {
        self.first_copies().filter_map(|job| Proxy::of(job))
    }

    /// The names of the caches, and of the proxies.
    pub fn purged_at(&self) -> impl Iterator<Item = String> {
        self.caches.keys().cloned().chain(self.proxies().map(Proxy::name))
    }

    pub fn is_purged_at(&self, name: &str) -> bool {
        self.caches.contains_key(name) || self.proxies().any(|proxy| proxy.name() == name)
    }

    /// Where the job of this `name` keeps copies of its source's pages.
    pub fn copies_folder(&self, name: &str) -> PathBuf {
        job::copies_folder(&self.state.folder(self.path.parent().unwrap_or(Path::new(""))), name)
    }

    /// What tells the data of one of its caches from any other's.
    pub fn cache_address(&self, cache: &str) -> String {
        self.caches[cache].identity(cache)
    }

    /// Tells the keys that are another job's rather than `job`'s: that one has taken a template
    /// over, or names the key more exactly.
    pub fn is_anothers<'a>(&'a self, job: &'a Job) -> impl Fn(&[u8]) -> bool + use<'a> {
        // Of a thousand jobs, few can claim a key that starts as this job's do.
        let rivals: Vec<_> =
            self.jobs.iter().filter(|other| other.key.overlaps(job.key.prefix())).collect();
        move |key| match key.starts_with(job.key.prefix().as_bytes()) {
            true => rivals.iter().any(|other| other.outbids(job, key)),
            false => self.jobs.iter().any(|other| other.outbids(job, key)),
        }
    }

    /// The twins of all jobs that write to `cache`.
    pub fn twins(&self, cache: &str) -> Vec<&Twin> {
        self.jobs.iter().filter(|job| job.cache == cache).flat_map(|job| job.twins()).collect()
    }

    /// What every key of preheat's own starts with.
    pub fn own_prefix(&self) -> String {
        format!("{}:", self.namespace)
    }

    /// Where the setting with a path such as `jobs.products.key` stands.
    pub fn location(&self, path: &str) -> Option<Location> {
        self.locations.get(path).cloned()
    }
}

fn valid<T>(named: Vec<(String, Option<T>)>) -> impl Iterator<Item = (String, T)> {
    named.into_iter().filter_map(|(name, item)| Some((name, item?)))
}

/// Names go into keys, globs and URLs, so they hold nothing that means something there.
fn check_name(name: &str, extra: &str) -> Result<()> {
    let fits = |c: char| c.is_alphanumeric() || extra.contains(c);
    if name.is_empty() || name.len() > 200 || !name.chars().all(fits) {
        return Err(Error::permanent("is not a valid name")
            .help(format!("use up to 200 letters, digits and any of {extra}")));
    }
    Ok(())
}

fn namespace(value: &section::Value) -> Result<String> {
    let name = text(value)?.trim_end_matches(':');
    check_name(name, "_-.:").map(|()| name.to_owned())
}
