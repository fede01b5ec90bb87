//! `preheat schedule`

use chrono::{SecondsFormat, SubsecRound, Utc};
use serde::Serialize;

use super::jobs::{Past, choose};
use super::status::relative;
use super::{Context, Exit, Stop};
use crate::config::parse_time;
use crate::model::{Error, Job, Time, Trigger};
use crate::scheduler::{Due, Outlook, forecast, forecast_after};
use crate::state::State;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Names or globs [default: all jobs]
    #[arg(value_name = "JOB")]
    jobs: Vec<String>,
    /// List the runs after this time, as in 2027-03-28T00:00:00+01:00, of jobs that are on time
    /// [default: those of a daemon that starts now]
    #[arg(long, value_name = "TIME")]
    after: Option<String>,
    /// How many runs to list, over all jobs
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    count: u32,
}

#[derive(Serialize)]
struct Coming<'a> {
    job: &'a str,
    /// In the job's time zone.
    at: String,
    reason: Trigger,
    #[serde(skip)]
    time: Time,
}

pub(super) async fn run(
    context: &Context,
    Arguments { jobs, after, count }: Arguments,
) -> Result<Exit, Stop> {
    let (engine, now) = (context.engine()?, Utc::now().trunc_subsecs(3));
    let jobs = choose(engine.catalog(), &jobs)?;
    let state = State::open_if_used(&engine.catalog().state).await?;
    let past = Past::read(engine.catalog(), state.as_ref()).await?;

    let mut forecasts = Vec::new();
    for job in jobs.iter().filter(|job| job.is_first_copy()) {
        let runs: Box<dyn Iterator<Item = Due>> = match &after {
            Some(after) => {
                let unclear = |error: Error| Error { message: format!("--after {error}"), ..error };
                let after = parse_time(after, job.zone)
                    .map_err(|error| Stop::With(Exit::BadArguments, unclear(error)))?;
                Box::new(forecast_after(job, past.lead(job), after))
            }
            None => {
                let source_pause = past.pauses.get(&job.source).copied();
                let outlook = Outlook { source_pause, ..Outlook::starting(now, past.lead(job)) };
                let record = past.records.get(&job.name).cloned().unwrap_or_default();
                Box::new(forecast(job, record, outlook, now))
            }
        };
        forecasts.push((&**job, runs.peekable()));
    }
    let merged = std::iter::from_fn(|| {
        let heads = forecasts.iter_mut().enumerate();
        let heads =
            heads.filter_map(|(index, (job, runs))| Some((runs.peek()?.at, -job.priority, index)));
        let (job, runs) = heads.min().map(|(.., index)| &mut forecasts[index])?;
        Some(coming(job, runs.next()?))
    });
    let runs: Vec<_> = merged.take(count as usize).collect();
    context.output.table(&runs, ["JOB", "AT", "WHEN", "REASON"], |run| {
        [run.job.to_owned(), run.at.clone(), relative(run.time), run.reason.to_string()]
    });
    Ok(Exit::Done)
}

fn coming(job: &Job, Due { at, trigger }: Due) -> Coming<'_> {
    let local = at.trunc_subsecs(3).with_timezone(&job.zone);
    Coming {
        job: &job.name,
        at: local.to_rfc3339_opts(SecondsFormat::AutoSi, true),
        reason: trigger,
        time: at,
    }
}
