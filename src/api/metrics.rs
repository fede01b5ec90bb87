//! `/metrics`. Labels are names from the configuration, so they are bounded and hold no key.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{Problem, Shared};
use crate::engine::Receipt;
use crate::model::{Error, Report};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// What is counted as it happens. The rest is looked up at each scrape.
pub struct Metrics {
    runs: Family<Labels, Counter>,
    rows: Family<Labels, Counter>,
    keys: Family<Labels, Counter>,
    purges: Family<Labels, Counter>,
    lookups: Family<Labels, Counter>,
    purged_keys: Counter,
    purge_seconds: Histogram,
    reload_refused: AtomicBool,
}

impl Default for Metrics {
    fn default() -> Self {
        let (runs, rows, keys, purges, lookups, purged_keys) = Default::default();
        Self {
            runs,
            rows,
            keys,
            purges,
            lookups,
            purged_keys,
            purge_seconds: Histogram::new(exponential_buckets(0.001, 3.0, 10)),
            reload_refused: false.into(),
        }
    }
}

impl Metrics {
    pub fn note_run(&self, report: &Report) {
        let (job, counts) = (("job", report.job.clone()), report.counts);
        self.runs.get_or_create(&vec![job.clone(), ("status", report.status.to_string())]).inc();
        self.rows.get_or_create(&vec![job.clone()]).inc_by(counts.rows);
        let keys = [
            ("created", counts.created),
            ("updated", counts.updated),
            ("unchanged", counts.unchanged),
            ("removed", counts.removed),
        ];
        for (change, count) in keys {
            self.keys.get_or_create(&vec![job.clone(), ("change", change.into())]).inc_by(count);
        }
    }

    pub(super) fn note_lookup(&self, job: &str, outcome: &str) {
        self.lookups.get_or_create(&vec![("job", job.into()), ("outcome", outcome.into())]).inc();
    }

    pub fn note_reload(&self, succeeded: bool) {
        self.reload_refused.store(!succeeded, Ordering::Relaxed);
    }

    /// False from a reload that was refused until one that is not.
    pub fn is_current(&self) -> bool {
        !self.reload_refused.load(Ordering::Relaxed)
    }

    pub(super) fn note_purge(&self, selector: &str, receipt: &Receipt, took: Duration) {
        let outcome = if receipt.pending.is_empty() { "applied" } else { "pending" };
        self.purges
            .get_or_create(&vec![("selector", selector.into()), ("outcome", outcome.into())])
            .inc();
        self.purged_keys.inc_by(receipt.removed);
        self.purge_seconds.observe(took.as_secs_f64());
    }
}

/// Metrics for Prometheus.
#[utoipa::path(get, path = "/metrics", security(()), responses((status = OK, body = String)))]
pub(super) async fn scrape(State(api): Shared) -> Result<impl IntoResponse, Problem> {
    let (mut registry, counted) = (Registry::with_prefix("preheat"), &api.metrics);
    registry.register("runs", "Runs of this daemon, by how they ended", counted.runs.clone());
    registry.register("rows", "Rows that its runs read", counted.rows.clone());
    registry.register("keys", "Keys that its runs dealt with", counted.keys.clone());
    registry.register("purges", "Purges that it answered", counted.purges.clone());
    registry.register("lookups", "Reads through it, by their outcome", counted.lookups.clone());
    registry.register("purged_keys", "Keys that they deleted", counted.purged_keys.clone());
    registry.register("purge_seconds", "How long they took", counted.purge_seconds.clone());

    let losses = Family::<Labels, Counter>::default();
    registry.register("cache_losses", "Times that the cache was found wiped", losses.clone());

    let touched = Family::<Labels, Counter>::default();
    registry.register(
        "changed_keys",
        "Keys and items that changed rows have touched",
        touched.clone(),
    );
    for job in api.engine.catalog().first_copies() {
        if let Some(track) = api.engine.track_of(job) {
            touched.get_or_create(&vec![("job", job.name.clone())]).inc_by(track.touched);
        }
    }

    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        move |labels: Labels, value: f64| _ = family.get_or_create(&labels).set(value)
    };
    let up = gauge("state_up", "Whether the state database answers");
    let current = gauge("config_reload_ok", "0 if the last reload was refused");
    let daemons = gauge("daemons", "Those that are alive on the state database");
    let leads = gauge("leader", "Whether this one relays events and follows changes");
    let healthy = gauge("job_healthy", "Whether the job has no concern");
    let state = gauge("job_state", "1 for the job's state");
    let concern = gauge("job_concern", "1 for each reason why the job is not healthy");
    let succeeded =
        gauge("job_last_success_timestamp_seconds", "When the last run that wrote all keys began");
    let fill = gauge("filter_fill_ratio", "The members of the last rebuild, against its capacity");
    let wrong = gauge("filter_false_positive_ratio", "As measured at the last rebuild");
    let peak = gauge("job_next_peak_timestamp_seconds", "When the present or next peak begins");
    let at_risk = gauge("job_peak_at_risk", "Whether the job may not be ready for that peak");
    let cache_up = gauge("cache_up", "Whether the cache answers, and is this installation's");
    let breaker = gauge("source_breaker_open", "Whether the source's circuit breaker is open");
    let paused = gauge("source_paused", "Whether the source is paused");
    let queries = gauge("source_queries", "This daemon's queries under way");
    let retained = gauge("source_retained_wal_bytes", "WAL that the source's slot holds back");
    let unconfirmed =
        gauge("source_lag_bytes", "WAL whose changes are not confirmed to be in the cache");
    let behind =
        gauge("job_change_lag_seconds", "The age of the oldest change that the cache may lack");
    let took = gauge("job_last_run_seconds", "How long the last run took");
    let pending =
        gauge("pending_purges", "Purges that are logged and not yet applied to the cache");
    let oldest = gauge("oldest_pending_purge_seconds", "How long the first of them has waited");
    let lag = gauge(
        "event_lag_seconds",
        "How much newer the latest event is than the last that the receiver has had",
    );

    let known = tokio::try_join!(api.job_views(None), api.state.pending());
    up(Vec::new(), f64::from(known.is_ok()));
    current(Vec::new(), f64::from(counted.is_current()));
    if let Ok((jobs, purges)) = known {
        for job in jobs {
            let label = ("job", job.name);
            healthy(vec![label.clone()], f64::from(job.healthy));
            state(vec![label.clone(), ("state", job.state.to_string())], 1.0);
            for name in job.concerns {
                concern(vec![label.clone(), ("concern", name.to_string())], 1.0);
            }
            if let Some(changes) = job.changes {
                behind(vec![label.clone()], changes.lag_seconds);
            }
            if let Some(next) = job.next_peak {
                peak(vec![label.clone()], next.begins.timestamp() as f64);
                at_risk(vec![label.clone()], f64::from(next.risk.is_some()));
            }
            if let Some(run) = job.last_run {
                took(vec![label.clone()], run.duration_ms as f64 / 1e3);
                if let Some(filter) = run.filter {
                    fill(vec![label.clone()], filter.members as f64 / filter.capacity as f64);
                    wrong(vec![label.clone()], filter.false_positive_rate);
                }
            }
            if let Some(time) = job.last_success {
                succeeded(vec![label], time.timestamp() as f64);
            }
        }
        for cache in api.engine.catalog().purged_at() {
            let waited =
                purges.at(&cache).map(|version| chrono::Utc::now().timestamp_micros() - version);
            pending(vec![("cache", cache.clone())], purges.at(&cache).count() as f64);
            oldest(vec![("cache", cache.clone())], waited.fold(0, i64::max) as f64 / 1e6);
        }
    }
    for cache in api.engine.catalog().caches.keys() {
        let (label, watch) = (vec![("cache", cache.clone())], api.engine.watched(cache));
        losses.get_or_create(&label).inc_by(watch.losses);
        cache_up(label, f64::from(watch.standing.is_up()));
    }
    for source in api.source_views() {
        let label = vec![("source", source.name)];
        breaker(label.clone(), f64::from(source.breaker_open));
        paused(label.clone(), f64::from(source.paused));
        if let Some(slot) = source.slot {
            retained(label.clone(), slot.retained_bytes as f64);
            unconfirmed(label.clone(), slot.lag_bytes as f64);
        }
        queries(label, source.queries as f64);
    }
    let roster = api.state.roster();
    daemons(Vec::new(), roster.size() as f64);
    leads(Vec::new(), f64::from(roster.leads()));
    for (receiver, delivered) in api.relay.progress().filter(|_| roster.leads()) {
        lag(
            vec![("receiver", receiver.into())],
            (api.feed.latest() - delivered).max(0) as f64 / 1e6,
        );
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::permanent)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text))
}
