//! `preheat status`, `runs` and `explain`

use std::time::Duration;

use chrono::Utc;
use humantime::format_duration;
use indicatif::HumanCount;

use super::client::Client;
use super::output::printable;
use super::{Context, Exit, Stop};
use crate::api::{JobView, KeyView};
use crate::config::{Level, Problem};
use crate::engine::Comparison;
use crate::model::{Error, Report, Time};
use crate::scheduler::{NextPeak, Risk};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Names or globs [default: all jobs]
    #[arg(value_name = "JOB")]
    jobs: Vec<String>,
    /// Exit with 1 if a job is unhealthy
    #[arg(long)]
    check: bool,
}

pub(super) async fn status(
    context: &Context,
    Arguments { jobs, check }: Arguments,
) -> Result<Exit, Stop> {
    let jobs = Client::new(context)?.jobs(&jobs, true).await?;
    show_jobs(context, &jobs);
    jobs.iter()
        .filter_map(|job| job.last_run.as_ref())
        .for_each(|run| context.output.report_error(run));
    for (job, changes) in jobs.iter().filter_map(|job| Some((&job.name, job.changes.as_ref()?))) {
        if let Some(message) = &changes.error {
            let error = Error::passing(format!("job `{job}` is not following changes: {message}"));
            context.output.warnings(&[Problem::new(
                Level::Warning,
                Error { help: changes.help.clone(), ..error },
                None,
            )]);
        }
    }
    if let Some(pending) = jobs.iter().map(|job| job.pending_purges).max().filter(|most| *most > 0)
    {
        let error =
            Error::passing(format!("purges are pending, up to {pending} for a cache or a proxy"))
                .help("the dashboard and the daemon's log say why");
        context.output.warnings(&[Problem::new(Level::Warning, error, None)]);
    }
    Ok(if check && jobs.iter().any(|job| !job.healthy) { Exit::Failed } else { Exit::Done })
}

pub(super) fn show_jobs(context: &Context, jobs: &[JobView]) {
    context.output.table(
        jobs,
        ["JOB", "STATE", "LAST RUN", "KEYS", "CHANGED", "NEXT RUN", "NEXT PEAK", "CONCERNS"],
        |job| {
            let (last, shown) =
                (job.last_run.as_ref(), job.current_run.as_ref().or(job.last_run.as_ref()));
            [
                job.name.clone(),
                job.state.to_string()
                    + &job
                        .paused_until
                        .map_or_else(String::new, |end| format!(", ends {}", relative(end))),
                last.map_or_else(dash, |run| {
                    format!("{} {}", run.status, relative(run.started_at))
                }),
                shown.map_or_else(dash, |run| HumanCount(run.counts.keys()).to_string()),
                shown.map_or_else(dash, |run| HumanCount(run.counts.changed()).to_string()),
                job.next_run.map_or_else(dash, relative),
                job.next_peak.map_or_else(dash, peak),
                Some(Vec::from_iter(job.concerns.iter().map(ToString::to_string)).join(", "))
                    .filter(|all| !all.is_empty())
                    .unwrap_or_else(dash),
            ]
        },
    );
}

fn peak(next: NextPeak) -> String {
    let prospect = match next.risk {
        None if next.ready => ", ready",
        None => "",
        Some(Risk::Missed) => ", missed",
        Some(Risk::Paused) => ", at risk: paused",
        Some(Risk::Failing) => ", at risk: failing",
        Some(Risk::TooSlow) => ", at risk: too slow",
    };
    relative(next.begins) + prospect
}

pub(super) async fn runs(context: &Context, job: String) -> Result<Exit, Stop> {
    let (client, mut runs) = (Client::new(context)?, Vec::<Report>::new());
    for job in client.jobs(&[job], true).await? {
        runs.extend(client.get::<Vec<Report>>(&["jobs", &job.name, "runs"]).await?);
    }
    let heads = [
        "JOB",
        "STARTED (UTC)",
        "TRIGGER",
        "STATUS",
        "TOOK",
        "ROWS",
        "CREATED",
        "UPDATED",
        "REMOVED",
        "ERROR",
    ];
    context.output.table(&runs, heads, |run| {
        let count = |count| HumanCount(count).to_string();
        [
            run.subject(),
            run.started_at.format("%F %T").to_string(),
            run.trigger.to_string(),
            run.status.to_string(),
            format!("{:.2}s", run.duration_ms as f64 / 1e3),
            count(run.counts.rows),
            count(run.counts.created),
            count(run.counts.updated),
            count(run.counts.removed),
            run.error.clone().unwrap_or_default(),
        ]
    });
    Ok(Exit::Done)
}

pub(super) async fn explain(context: &Context, key: String) -> Result<Exit, Stop> {
    let view: KeyView = Client::new(context)?.get(&["explain", &key]).await?;
    context.output.result(&view, || {
        let known = &view.explanation;
        let cache = match known.ttl_ms {
            Some(millis) => format!("there, expires in {}", rough(Duration::from_millis(millis))),
            None if known.exists => "there, never expires".into(),
            None => "not there".into(),
        };
        let source = match known.comparison {
            Some(Comparison::Same) => "has the same value",
            Some(Comparison::Different) => "has another value",
            Some(Comparison::Missing) => "has a value for it",
            Some(Comparison::NoRow) => "has no row for it",
            None => known.error.as_deref().unwrap_or("-"),
        };
        let purge = known.last_purge.as_ref().map_or_else(dash, |purge| {
            let by = purge.actor.address.as_deref().unwrap_or("preheat itself or a command");
            format!("{} by {}, from {by}", relative(purge.actor.at), purge.selector.kind())
        });
        let lines = [
            ("key", known.key.clone()),
            (
                "job",
                known.job.clone().unwrap_or_else(|| {
                    "in the configuration, none makes keys of this shape".into()
                }),
            ),
            ("cache", cache),
            ("source", source.to_owned()),
            ("last purge", purge),
            ("next refresh", view.next_refresh.map_or_else(dash, relative)),
        ];
        lines.map(|(label, text)| format!("{label:14}{}", printable(&text))).join("\n")
    });
    Ok(Exit::Done)
}

fn dash() -> String {
    "-".into()
}

pub(super) fn relative(time: Time) -> String {
    let ahead = time - Utc::now();
    match ahead.abs().to_std().unwrap_or_default() {
        distance if distance.as_secs() == 0 => "now".into(),
        distance if ahead.num_seconds() > 0 => format!("in {}", rough(distance)),
        distance => format!("{} ago", rough(distance)),
    }
}

/// The two largest units of `duration`.
fn rough(duration: Duration) -> String {
    let exact = format_duration(Duration::from_secs(duration.as_secs())).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

pub(super) fn dashboard(context: &Context) -> Result<Exit, Stop> {
    let link = Client::new(context)?.dashboard();
    context.output.result(&serde_json::json!({ "url": link }), || link.clone());
    Ok(Exit::Done)
}
