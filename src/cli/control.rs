//! `preheat trigger`, `cancel`, `pause` and `resume`

use futures_util::{StreamExt, stream};
use reqwest::Method;

use super::client::Client;
use super::status::show_jobs;
use super::{Context, Exit, Stop};
use crate::api::{JobView, SourceView};
use crate::model::{Report, Status};

/// Runs that are waited for at once. The daemon has its own limit on how many run.
const WAITS: usize = 64;

#[derive(clap::Args)]
pub(super) struct Trigger {
    /// Names or globs
    #[arg(value_name = "JOB", required = true)]
    jobs: Vec<String>,
    /// Wait for the runs, and show their reports
    #[arg(long)]
    wait: bool,
    /// Carry out a mass removal at once, and on a first run overwrite values of another shape
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(super) struct Choice {
    /// Names or globs [default: all jobs]
    #[arg(value_name = "JOB")]
    pub jobs: Vec<String>,
    /// The whole source, whose running queries a pause cancels; with JOB, only those jobs of it
    #[arg(long, value_name = "NAME")]
    pub source: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct Pause {
    #[command(flatten)]
    choice: Choice,
    /// How long, as in 30m [default: until resumed]
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<String>,
}

pub(super) async fn trigger(
    context: &Context,
    Trigger { jobs, wait, force }: Trigger,
) -> Result<Exit, Stop> {
    let query = [("wait", wait.to_string()), ("force", force.to_string())];
    if !wait {
        return each(context, Choice { jobs, source: None }, "run", &query).await;
    }
    let client = Client::new(context)?;
    let jobs = client.jobs(&jobs, false).await?;
    let run = |job: &JobView| {
        client.json::<Report>(client.request(Method::POST, &["jobs", &job.name, "run"], &query))
    };
    let (mut reports, mut exit) = (stream::iter(&jobs).map(run).buffered(WAITS), Exit::Done);
    while let Some(report) = reports.next().await.transpose()? {
        context.output.report(&report);
        if report.status != Status::Ok {
            exit = Exit::Failed;
        }
    }
    Ok(exit)
}

pub(super) async fn pause(
    context: &Context,
    Pause { choice, duration }: Pause,
) -> Result<Exit, Stop> {
    each(context, choice, "pause", &Vec::from_iter(duration.map(|duration| ("for", duration))))
        .await
}

/// Without a choice, it ends every pause: those of the sources too.
pub(super) async fn resume(context: &Context, choice: Choice) -> Result<Exit, Stop> {
    if choice.jobs.is_empty() && choice.source.is_none() {
        let client = Client::new(context)?;
        for source in
            client.get::<Vec<SourceView>>(&["sources"]).await?.iter().filter(|it| it.paused)
        {
            client
                .send(client.request(Method::POST, &["sources", &source.name, "resume"], &[]))
                .await?;
        }
    } else if !choice.jobs.is_empty() {
        let sources: Vec<SourceView> = Client::new(context)?.get(&["sources"]).await?;
        for SourceView { name, .. } in sources.iter().filter(|source| source.paused) {
            context.output.note(format_args!(
                "source `{name}` stays paused until `preheat resume --source {name}`"
            ));
        }
    }
    each(context, choice, "resume", &[]).await
}

/// Posts `action` for each chosen job, and shows the jobs as they are then.
pub(super) async fn each(
    context: &Context,
    choice: Choice,
    action: &str,
    query: &[(&str, String)],
) -> Result<Exit, Stop> {
    let client = Client::new(context)?;
    if let (Some(source), []) = (&choice.source, &choice.jobs[..]) {
        client.send(client.request(Method::POST, &["sources", source, action], query)).await?;
        let mut jobs = client.jobs(&[], false).await?;
        jobs.retain(|job| job.source.as_ref() == Some(source));
        show_jobs(context, &jobs);
        return Ok(Exit::Done);
    }
    let mut jobs = client.jobs(&choice.jobs, false).await?;
    if let Some(source) = &choice.source {
        jobs.retain(|job| job.source.as_ref() == Some(source));
        if jobs.is_empty() {
            let error = crate::model::Error::permanent(format!(
                "none of those jobs reads the source `{source}`"
            ));
            return Err(Stop::With(Exit::BadArguments, error));
        }
    }
    let (mut done, mut exit) = (Vec::new(), Exit::Done);
    for job in &jobs {
        match client.json(client.request(Method::POST, &["jobs", &job.name, action], query)).await {
            Ok(job) => done.push(job),
            Err(Stop::With(Exit::Failed, error)) => {
                context.output.error(error);
                exit = Exit::Failed;
            }
            Err(stop) => return Err(stop),
        }
    }
    if !done.is_empty() {
        show_jobs(context, &done);
    }
    Ok(exit)
}
