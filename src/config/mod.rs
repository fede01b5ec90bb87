//! From TOML files to a validated [`Catalog`].
//!
//! Loading never stops at a mistake: it notes a [`Problem`] and goes on, so that one `check`
//! shows them all.

mod admin;
mod duration;
mod endpoint;
mod file;
mod job;
mod problem;
mod secret;
mod section;
mod webhook;

use std::collections::{BTreeMap, HashMap};

use std::path::Path;
use std::sync::Arc;

pub use admin::{AdminConfig, Identity, Token};
pub use duration::parse as parse_duration;
pub use endpoint::{Address, CacheConfig, Database, Login, Server, SourceConfig, StateConfig};
pub use file::locate;
pub use problem::{Level, Location, Problem};
pub use webhook::WebhookConfig;

use crate::model::{Error, Job, Result, Time};
use file::File;
use problem::Problems;
use section::{Section, count, text};

/// Everything that the configuration says.
#[derive(Debug)]
pub struct Catalog {
    pub state: StateConfig,
    /// Starts every key of preheat's own.
    pub namespace: String,
    pub max_concurrent_runs: usize,
    pub admin: AdminConfig,
    pub sources: BTreeMap<String, SourceConfig>,
    pub caches: BTreeMap<String, CacheConfig>,
    pub webhooks: BTreeMap<String, WebhookConfig>,
    /// In the order of their files.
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
        let documents: Vec<_> = files.iter().map(|file| (file, file.parse(&problems))).collect();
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
        let admin = AdminConfig::read(main, folder, &state);

        let sources = Section::each(&mut tops, "sources", |_, s| SourceConfig::read(s, folder));
        let caches = Section::each(&mut tops, "caches", |_, s| CacheConfig::read(s, folder));
        let webhooks = Section::each(&mut tops, "webhooks", |_, s| WebhookConfig::read(s, folder));
        let mut reader = job::Reader::new(&sources, &caches, &namespace, now);
        let jobs = Section::each(&mut tops, "jobs", |name, section| reader.read(name, section));
        if jobs.is_empty() {
            let error = Error::permanent("no job is defined")
                .help("add a [jobs.NAME] table here, or in a .toml file in jobs/ beside this one");
            problems.add(Problem::new(Level::Warning, error, None));
        }
        tops.into_iter().for_each(Section::finish);

        let locations = problems.take_locations();
        let warnings = problems.into_sorted();
        if warnings.iter().any(|problem| problem.level == Level::Error) {
            return Err(warnings);
        }
        Ok(Self {
            state,
            namespace,
            max_concurrent_runs,
            admin,
            webhooks: valid(webhooks).collect(),
            sources: valid(sources).collect(),
            caches: valid(caches).collect(),
            jobs: valid(jobs).map(|(_, job)| Arc::new(job)).collect(),
            warnings,
            locations,
        })
    }

    pub fn job(&self, name: &str) -> Option<&Arc<Job>> {
        self.jobs.iter().find(|job| job.name == name)
    }

    /// Whether `key` is another job's rather than `job`'s: that one has taken a template over, or
    /// names the key more exactly.
    pub fn is_anothers(&self, job: &Job, key: &[u8]) -> bool {
        self.jobs.iter().any(|other| other.outbids(job, key))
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
