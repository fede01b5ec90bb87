//! `preheat run`

use super::{Context, Exit, Stop};
use crate::daemon::{self, Signals};
use crate::engine::Engine;
use crate::model::{Report, Status};

pub(super) async fn run(context: &Context) -> Result<Exit, Stop> {
    let (mut stops, mut reloads) = (Signals::catch()?, Signals::catch_hangup()?);
    let engine = Engine::new(context.catalog()?.compact());
    daemon::run(engine, &mut stops, &mut reloads, |report| {
        log(report);
        if context.output.json {
            context.output.report(report);
        }
    })
    .await?;
    Ok(Exit::Done)
}

fn log(report: &Report) {
    let Report { job, cache, status, trigger, counts, version, duration_ms, error, help, .. } =
        report;
    // The journal shows the message alone, unless it is asked for the fields.
    let cause = error.as_ref().map_or_else(String::new, |error| format!(": {error}"));
    macro_rules! log_at {
        ($level:ident) => {
            tracing::$level!(
                %job, cache, %status, %trigger,
                rows = counts.rows, skipped = counts.skipped, created = counts.created,
                updated = counts.updated, unchanged = counts.unchanged, removed = counts.removed,
                version, duration_ms, error, help,
                "run of `{}` ended {status}{cause}", report.subject()
            )
        };
    }
    match status {
        Status::Ok | Status::Running => log_at!(info),
        Status::Held | Status::Cancelled => log_at!(warn),
        Status::Failed | Status::Interrupted => log_at!(error),
    }
}
