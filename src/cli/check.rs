//! `preheat check`

use serde_json::json;

use super::output::GREEN;
use super::{Context, Exit, Stop};
use crate::config::{Catalog, Level};
use crate::model::Retry;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Also try every connection, and have the databases check the queries and their columns
    #[arg(long)]
    connect: bool,
    /// Pass over variables that are not set, and files of secrets that cannot be read here
    #[arg(long, conflicts_with = "connect")]
    without_secrets: bool,
}

pub(super) async fn run(
    context: &Context,
    Arguments { connect, without_secrets }: Arguments,
) -> Result<Exit, Stop> {
    if without_secrets {
        let loaded = Catalog::load(&context.path()?, chrono::Utc::now());
        let mut problems = loaded.map_or_else(|problems| problems, |catalog| catalog.warnings);
        problems.retain(|problem| problem.retry == Retry::Permanent);
        if problems.iter().any(|problem| problem.level == Level::Error) {
            return Err(context.refuse(&problems));
        }
        context.output.warnings(&problems);
        let text = || format!("{GREEN}ok{GREEN:#}, apart from its secrets");
        context.output.result(&json!({ "status": "ok", "connected": false }), text);
        return Ok(Exit::Done);
    }
    let (engine, output) = (context.engine()?, context.output);
    if connect {
        let verdict = engine.verify().await;
        engine.close().await;
        output.warnings(&verdict.warnings);
        output.problems(&verdict.unreachable);
        output.problems(&verdict.mistakes);
        if !verdict.mistakes.is_empty() {
            return Ok(Exit::BadConfiguration);
        } else if !verdict.unreachable.is_empty() {
            return Ok(Exit::Failed);
        }
    }
    let jobs = engine.catalog().first_copies().count();
    output.result(&json!({ "status": "ok", "jobs": jobs, "connected": connect }), || {
        let noun = if jobs == 1 { "job" } else { "jobs" };
        let scope = if connect {
            "connections and queries included"
        } else {
            "add --connect to try the connections and queries"
        };
        format!("{GREEN}ok{GREEN:#}: {jobs} {noun}; {scope}")
    });
    Ok(Exit::Done)
}
