//! `preheat warm`

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;

use super::jobs::{Foreground, choose};
use super::output::Output;
use super::{Context, Exit, Stop};
use crate::engine::{Engine, Relay, Request};
use crate::model::{Error, Job, Report, Status, Trigger};
use crate::state::State;

/// How often a lease that is taken is asked for again.
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Names or globs [default: all jobs]
    #[arg(value_name = "JOB")]
    jobs: Vec<String>,
    /// Carry out a mass removal at once, and on a first run overwrite values of another shape
    #[arg(long)]
    force: bool,
}

pub(super) async fn run(
    context: &Context,
    Arguments { jobs, force }: Arguments,
) -> Result<Exit, Stop> {
    let (engine, output) = (context.engine()?, context.output);
    let catalog = engine.catalog();
    let jobs = choose(catalog, &jobs)?;
    let state = State::open(&catalog.state).await?;

    let warm = |job, request| warm(engine.clone(), state.clone(), output, job, request);
    let foreground =
        Foreground { catalog, state: Some(&state), output, trigger: Trigger::Manual, force };
    let exit = foreground.each(&jobs, warm, |report| {
        output.report(&report);
        report.status == Status::Ok
    });
    let exit = exit.await;
    let caches = jobs
        .iter()
        .filter(|job| job.has_cache())
        .map(|job| job.cache.clone())
        .collect::<BTreeSet<_>>();
    announce(&engine, &state, caches.into_iter().collect()).await;
    tokio::join!(engine.close(), state.close());
    exit
}

/// Runs `job`, once its lease is to be had.
async fn warm(
    engine: Arc<Engine>,
    state: State,
    output: Output,
    job: Arc<Job>,
    request: Request,
) -> Report {
    let mut said_so = false;
    let (status, error) = loop {
        match engine.run(&state, &job, &request).await {
            Ok(Some(report)) => return report,
            Err(error) => break (Status::Failed, error),
            Ok(None) if std::mem::replace(&mut said_so, true) => {}
            Ok(None) => output.note(format_args!("{}: waiting for another run to end", job.name)),
        }
        if request.cancel.run_until_cancelled(tokio::time::sleep(POLL)).await.is_none() {
            break (Status::Cancelled, Error::passing("cancelled before it began"));
        }
    };
    let mut report = Report::running(&job, request.trigger, Utc::now());
    report.end_with(status, error);
    report
}

/// Delivers the events that `caches` lack, so that applications hear of them without a daemon.
pub(super) async fn announce(engine: &Arc<Engine>, state: &State, caches: Vec<String>) {
    let announcing =
        async { Relay::to_caches(engine.clone(), state.clone(), caches).await?.flush().await };
    if let Err(error) = announcing.await {
        tracing::warn!("events are kept for a later run or the daemon to deliver: {error}");
    }
}
