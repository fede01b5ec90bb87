//! What only a connection can show of a configuration. Nothing is written, no query is run and no page warmed.

use futures_util::future::join_all;

use super::Engine;
use crate::config::{Level, Problem};
use crate::model::{Error, Expiry, Input, Job, Renderer, Result, Retry, same_columns};
use crate::source::changes::{Finding, Gravity, Usage};
use crate::state::State;

#[derive(Default)]
pub struct Verdict {
    /// Servers that cannot be used now.
    pub unreachable: Vec<Problem>,
    /// Jobs that cannot work as they are written.
    pub mistakes: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl Engine {
    pub async fn verify(&self) -> Verdict {
        let sources = self.sources.iter().map(|(name, source)| async move {
            if let Err(error) = source.probe().await {
                return vec![(Retry::Passing, self.problem(&format!("sources.{name}"), error))];
            }
            let jobs = self.catalog.first_copies().filter(|job| job.source == *name);
            [
                join_all(jobs.map(|job| self.verify_job(job))).await.concat(),
                self.verify_log(name).await,
                self.verify_slots(name).await,
            ]
            .concat()
        });
        let caches = self.caches.keys().map(|name| async move {
            let errors = self.verify_cache(name).await.unwrap_or_else(|error| vec![error]);
            Vec::from_iter(
                errors
                    .into_iter()
                    .map(|error| (Retry::Passing, self.problem(&format!("caches.{name}"), error))),
            )
        });
        let state = async {
            let error = State::probe(&self.catalog.state).await.err()?;
            Some((Retry::Passing, self.problem("state", error)))
        };
        let (sources, caches, state) = tokio::join!(join_all(sources), join_all(caches), state);

        let mut all: Vec<_> = sources
            .into_iter()
            .flatten()
            .chain(caches.into_iter().flatten())
            .chain(state)
            .collect();
        all.sort_by(|a, b| a.1.location.cmp(&b.1.location));
        let mut verdict = Verdict::default();
        for (retry, problem) in all {
            match retry {
                _ if problem.level == Level::Warning => verdict.warnings.push(problem),
                Retry::Passing => verdict.unreachable.push(problem),
                Retry::Permanent => verdict.mistakes.push(problem),
            }
        }
        if verdict.unreachable.is_empty() {
            let warnings =
                join_all(self.catalog.caches.keys().map(|cache| self.verify_policy(cache)));
            verdict.warnings.extend(warnings.await.into_iter().flatten());
        }
        verdict
    }

    /// What keeps the jobs from writing to the cache of that `name`.
    async fn verify_cache(&self, name: &str) -> Result<Vec<Error>> {
        self.caches[name].probe().await?;
        let Some(redis) = self.caches[name].redis() else { return Ok(Vec::new()) };
        let jobs = Vec::from_iter(
            self.catalog.jobs.iter().filter(|job| job.cache == name).map(|job| &**job),
        );
        let refusals = redis.refusals(&jobs).await?;
        if refusals.is_empty() {
            redis.probe_write(format!("{}probe", self.catalog.own_prefix()).as_bytes()).await?;
        }
        Ok(refusals)
    }

    /// A warning, if `cache` may evict keys that are meant never to expire, or hides what it does.
    async fn verify_policy(&self, cache: &str) -> Option<Problem> {
        let redis = self.caches[cache].redis()?;
        let error = if redis.may_ask_info().await == Ok(false) {
            Error::permanent(format!(
                "cache `{cache}` does not allow INFO. Lost keys and undone purges are noticed as soon as ever; but a restart or a \
                 failover while no daemon runs goes unnoticed by filters, and evictions can pass for a flush"
            ))
            .help("grant `+info` if you can; docs/caches.md has the rest")
        } else {
            let job = self
                .catalog
                .jobs
                .iter()
                .find(|job| job.cache == cache && job.expiry == Expiry::Never)?;
            let policy = redis.policy_that_evicts_all().await.ok()??;
            Error::permanent(format!(
                "cache `{cache}` has the eviction policy {policy}, so when it is full it drops even \
                 keys that never expire, such as those of job `{}`",
                job.family
            ))
            .help("set `maxmemory-policy` to volatile-lru or noeviction; else they are missing until a refill")
        };
        Some(Problem { level: Level::Warning, ..self.problem(&format!("caches.{cache}"), error) })
    }

    /// What keeps the jobs that follow the log of `source` from doing so.
    async fn verify_log(&self, source: &str) -> Vec<(Retry, Problem)> {
        let Some((_, mut jobs)) = self.followers().find(|(name, _)| *name == source) else {
            return Vec::new();
        };
        jobs.retain(|job| job.is_first_copy());
        let findings = self.sources[source].examine(&self.catalog.namespace, &jobs).await;
        let problem = |Finding { job, gravity, error }| {
            let (path, subject) = match job {
                Some(place) => (
                    format!("jobs.{}.follow", jobs[place].name),
                    format!("job `{}`", jobs[place].name),
                ),
                None => (format!("sources.{source}"), format!("source `{source}`")),
            };
            let level = if gravity == Gravity::Advice { Level::Warning } else { Level::Error };
            (error.retry, Problem { level, ..self.problem(&path, error.within(subject)) })
        };
        findings
            .unwrap_or_else(|error| vec![Finding::of_server(error)])
            .into_iter()
            .map(problem)
            .collect()
    }

    /// A warning for each slot that nobody reads and no job has a use for.
    async fn verify_slots(&self, source: &str) -> Vec<(Retry, Problem)> {
        let slot_of = |source: &str| self.sources[source].slot(&self.catalog.namespace);
        let Some(mut slot) = slot_of(source) else { return Vec::new() };
        let used = Vec::from_iter(
            self.followers().filter_map(|(source, _)| Some(slot_of(source)?.name().to_owned())),
        );
        let mut unused = slot.all().await.unwrap_or_default();
        slot.close().await;
        unused.retain(|usage| usage.reader.is_none() && !used.contains(&usage.slot));
        let warning = |Usage { slot, .. }| {
            let error = Error::permanent(format!("source `{source}`: the slot {slot} holds back WAL, and no job follows it"))
            .help(format!("unless it is another installation's, drop it with `preheat slot drop {source} --name {slot}`"));
            (
                error.retry,
                Problem {
                    level: Level::Warning,
                    ..self.problem(&format!("sources.{source}"), error)
                },
            )
        };
        unused.into_iter().map(warning).collect()
    }

    async fn verify_job(&self, job: &Job) -> Vec<(Retry, Problem)> {
        let problem = |setting: &str, error: Error| {
            let path = format!("jobs.{}.{setting}", job.name);
            (error.retry, self.problem(&path, error.within(format_args!("job `{}`", job.name))))
        };
        let columns = match self.source(job).describe(&job.input).await {
            Ok(columns) => columns,
            Err(error) => return vec![problem(job.input.setting(), error)],
        };
        let mismatches = Renderer::bind(job, &columns).err().unwrap_or_default();
        let mut problems =
            Vec::from_iter(mismatches.into_iter().map(|it| problem(it.setting, it.error)));
        if let Some(lookup) = &job.lookup {
            let looked_up =
                self.source(job).describe(&Input::Sql(lookup.query.blank().clone())).await;
            let outcome = looked_up.and_then(|looked_up| same_columns(&columns, &looked_up));
            problems.extend(outcome.err().map(|error| problem("lookup", error)));
        }
        if let Some(cursor) = job.cursor() {
            let checking =
                async { self.source(job).polling(&job.input, cursor).await?.check().await };
            problems.extend(checking.await.err().map(|error| problem("cursor", error)));
        }
        if let Some(filter) = job.filter {
            for redis in self.catalog.copies(&job.name).filter_map(|copy| self.cache(copy).redis())
            {
                let outcome = redis.loading(job.key.prefix(), filter.format).await;
                let mistake = outcome.err().filter(|error| error.retry == Retry::Permanent);
                problems.extend(mistake.map(|error| problem("format", error)));
            }
        }
        problems
    }

    fn problem(&self, path: &str, error: Error) -> Problem {
        Problem::new(Level::Error, error, self.catalog.location(path))
    }
}
