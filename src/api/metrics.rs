//! `/metrics`. Labels are names from the configuration, so they are bounded and hold no key.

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
use crate::model::{Error, Report, Status};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// What is counted as it happens. The rest is looked up at each scrape.
pub struct Metrics {
    runs: Family<Labels, Counter>,
    rows: Family<Labels, Counter>,
    keys: Family<Labels, Counter>,
    purges: Family<Labels, Counter>,
    purged_keys: Counter,
    purge_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let (runs, rows, keys, purges, purged_keys) = Default::default();
        Self {
            runs,
            rows,
            keys,
            purges,
            purged_keys,
            purge_seconds: Histogram::new(exponential_buckets(0.001, 3.0, 10)),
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
    registry.register("purged_keys", "Keys that they deleted", counted.purged_keys.clone());
    registry.register("purge_seconds", "How long they took", counted.purge_seconds.clone());

    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
        registry.register(name, help, family.clone());
        move |labels: Labels, value: f64| _ = family.get_or_create(&labels).set(value)
    };
    let up = gauge("state_up", "Whether the state database answers");
    let healthy = gauge(
        "job_healthy",
        "Whether the job is defined and not paused, and its last run ended ok",
    );
    let state = gauge("job_state", "1 for the job's state");
    let succeeded =
        gauge("job_last_success_timestamp_seconds", "When the last run began, if it ended ok");
    let took = gauge("job_last_run_seconds", "How long the last run took");
    let pending =
        gauge("pending_purges", "Purges that are logged and not yet applied to the cache");
    let lag = gauge(
        "event_lag_seconds",
        "How much newer the latest event is than the last that the receiver has had",
    );

    let known = tokio::try_join!(api.job_views(), api.state.pending());
    up(Vec::new(), f64::from(known.is_ok()));
    if let Ok((jobs, purges)) = known {
        for job in jobs {
            let label = ("job", job.name);
            healthy(vec![label.clone()], f64::from(job.healthy));
            state(vec![label.clone(), ("state", job.state.to_string())], 1.0);
            let Some(run) = job.last_run else { continue };
            took(vec![label.clone()], run.duration_ms as f64 / 1e3);
            if run.status == Status::Ok {
                succeeded(vec![label], run.started_at.timestamp() as f64);
            }
        }
        for cache in api.engine.catalog().caches.keys() {
            pending(
                vec![("cache", cache.clone())],
                purges.values().filter(|caches| caches.contains(cache)).count() as f64,
            );
        }
    }
    for (receiver, delivered) in api.relay.progress() {
        lag(
            vec![("receiver", receiver.into())],
            (api.feed.latest() - delivered).max(0) as f64 / 1e6,
        );
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::permanent)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text))
}
