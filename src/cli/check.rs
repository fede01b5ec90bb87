//! `preheat check`

use serde_json::json;

use super::output::GREEN;
use super::{Context, Exit, Stop};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Also try every connection, and have the databases check the queries and their columns
    #[arg(long)]
    connect: bool,
}

pub(super) async fn run(context: &Context, Arguments { connect }: Arguments) -> Result<Exit, Stop> {
    let (engine, output) = (context.engine()?, context.output);
    if connect {
        let verdict = engine.verify().await;
        output.warnings(&verdict.warnings);
        output.problems(&verdict.unreachable);
        output.problems(&verdict.mistakes);
        if !verdict.mistakes.is_empty() {
            return Ok(Exit::BadConfiguration);
        } else if !verdict.unreachable.is_empty() {
            return Ok(Exit::Failed);
        }
    }
    let jobs = engine.catalog().jobs.len();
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
