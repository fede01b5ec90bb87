//! `preheat plan`

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use indicatif::HumanBytes;

use super::jobs::{Foreground, choose};
use super::output::{GREEN, RED, YELLOW, printable, summary};
use super::{Context, Exit, Stop};
use crate::config::{Level, Problem};
use crate::engine::{Action, Need, Plan};
use crate::model::{Error, Job, Status, Trigger};
use crate::state::State;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Names or globs [default: all jobs]
    #[arg(value_name = "JOB")]
    jobs: Vec<String>,
    /// Show up to N of each job's keys that would change
    #[arg(long, value_name = "N", num_args = 0..=1, default_value = "0", default_missing_value = "10")]
    diff: usize,
    /// Plan for `warm --force`
    #[arg(long)]
    force: bool,
}

pub(super) async fn run(
    context: &Context,
    Arguments { jobs, diff, force }: Arguments,
) -> Result<Exit, Stop> {
    let (engine, output) = (context.engine()?, context.output);
    let catalog = engine.catalog();
    let jobs = choose(catalog, &jobs)?;
    let state = State::open_if_used(&catalog.state).await?;

    let plan = |job: Arc<Job>, request| {
        let (engine, state) = (engine.clone(), state.clone());
        async move { (job.cache.clone(), engine.plan(state.as_ref(), &job, &request, diff).await) }
    };
    let mut needs: HashMap<String, Need> = HashMap::new();
    let foreground =
        Foreground { catalog, state: state.as_ref(), output, trigger: Trigger::Plan, force };
    let exit = foreground.each(&jobs, plan, |(cache, plan)| {
        output.result(&plan, || describe(&plan));
        output.report_error(&plan.report);
        let total = needs.entry(cache).or_default();
        total.additional += plan.memory.additional;
        total.cache = total.cache.or(plan.memory.cache);
        plan.report.status == Status::Ok
    });
    let exit = exit.await;
    engine.close().await;
    output.warnings(
        &needs.iter().filter_map(|(cache, need)| shortage(cache, need)).collect::<Vec<_>>(),
    );
    exit
}

fn describe(plan: &Plan) -> String {
    let mut text = summary(&plan.report);
    for difference in &plan.diff {
        let (sign, color) = match difference.action {
            Action::Create => ('+', GREEN),
            Action::Update => ('~', YELLOW),
            Action::Remove => ('-', RED),
        };
        _ = write!(text, "\n  {color}{sign} {}{color:#}", printable(&difference.key));
        for (label, value) in [("old", &difference.old), ("new", &difference.new)] {
            text.extend(value.iter().map(|value| format!("\n      {label}: {}", printable(value))));
        }
    }
    if plan.report.status.is_complete() && (plan.report.pages.is_none() || plan.memory.needed > 0) {
        let Need { needed, additional, cache } = plan.memory;
        _ = write!(
            text,
            "\n  memory: about {}, of which {} is new",
            HumanBytes(needed),
            HumanBytes(additional)
        );
        text.extend(cache.map(|cache| match cache.maxmemory {
            Some(limit) => format!(
                "; the cache uses {} of its maxmemory of {}",
                HumanBytes(cache.used_memory),
                HumanBytes(limit)
            ),
            None => {
                format!("; the cache uses {} and has no maxmemory", HumanBytes(cache.used_memory))
            }
        }));
    }
    text
}

/// A warning, if what all the jobs would add to a cache does not fit into it.
fn shortage(cache: &str, need: &Need) -> Option<Problem> {
    let room = need.cache?.maxmemory?.saturating_sub(need.cache?.used_memory);
    let message = format!(
        "cache `{cache}` has room for {}, and the new keys need about {}",
        HumanBytes(room),
        HumanBytes(need.additional)
    );
    let error = Error::permanent(message).help("raise `maxmemory`, or load fewer rows or columns");
    (need.additional > room).then(|| Problem::new(Level::Warning, error, None))
}
