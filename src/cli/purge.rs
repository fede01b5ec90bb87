//! `preheat purge`

use chrono::Utc;
use indicatif::HumanCount;
use reqwest::Method;

use super::client::Client;
use super::output::printable;
use super::{Context, Exit, Stop};
use crate::api::PurgeRequest;
use crate::engine::{Order, Purger, Receipt};
use crate::model::{Actor, Error, Mode, Role, Selector};
use crate::state::State;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("selector").required(true).args(["keys", "prefix", "job", "tags", "urls"]))]
pub(super) struct Arguments {
    /// A key; may be repeated
    #[arg(long = "key", value_name = "KEY")]
    keys: Option<Vec<String>>,
    /// Every key that starts with this literal text
    #[arg(long)]
    prefix: Option<String>,
    /// All of a job's keys
    #[arg(long)]
    job: Option<String>,
    /// The keys that preheat wrote with this tag; may be repeated
    #[arg(long = "tag", value_name = "TAG")]
    tags: Option<Vec<String>>,
    /// A page of a URL job; may be repeated
    #[arg(long = "url", value_name = "URL")]
    urls: Option<Vec<String>>,
    /// Replace the keys in place, with no miss
    #[arg(long)]
    refresh: bool,
    /// Count the keys, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do it in this process, and leave reading the keys again to a daemon
    #[arg(long, conflicts_with = "refresh")]
    direct: bool,
}

pub(super) async fn run(context: &Context, arguments: Arguments) -> Result<Exit, Stop> {
    let Arguments { keys, prefix, job, tags, urls, refresh, dry_run, direct } = arguments;
    let request = PurgeRequest {
        keys,
        prefix,
        job,
        tags,
        urls,
        mode: if refresh { Mode::Refresh } else { Mode::Delete },
        dry_run,
    };
    let selector = request.selector().map_err(|error| Stop::With(Exit::BadArguments, error))?;
    let receipt: Receipt = if direct {
        purge_directly(context, selector, dry_run).await?
    } else {
        let client = Client::new(context)?;
        client.json(client.request(Method::POST, &["purge"], &[]).json(&request)).await?
    };
    context.output.result(&receipt, || describe(&receipt, &request));
    Ok(if receipt.pending.is_empty() { Exit::Done } else { Exit::Failed })
}

async fn purge_directly(
    context: &Context,
    selector: Selector,
    dry_run: bool,
) -> Result<Receipt, Stop> {
    let engine = context.engine()?;
    let state = State::open(&engine.catalog().state).await?;
    let purger = Purger::start(engine.clone(), state.clone());
    if let Selector::Job(name) = &selector
        && !purger.knows_job(name).await?
    {
        return Err(Stop::With(
            Exit::BadArguments,
            Error::permanent(format!("there is no job `{name}`")),
        ));
    }
    purger.check(&selector).map_err(|error| Stop::With(Exit::BadArguments, error))?;
    let order = Order {
        selector,
        mode: Mode::Delete,
        actor: Actor { at: Utc::now(), role: Role::Direct, address: None },
    };
    let receipt = if dry_run { purger.dry_run(order).await? } else { purger.purge(order).await? };
    let reached =
        engine.catalog().caches.keys().filter(|cache| !dry_run && !receipt.pending.contains(cache));
    super::warm::announce(&engine, &state, reached.cloned().collect()).await;
    state.close().await;
    Ok(receipt)
}

fn describe(receipt: &Receipt, request: &PurgeRequest) -> String {
    let keys = format!(
        "{} {}",
        HumanCount(receipt.removed),
        if receipt.removed == 1 { "key" } else { "keys" }
    );
    let version = receipt.version.unwrap_or_default();
    let mut lines = vec![match request.mode {
        _ if request.dry_run => format!("would purge {keys}"),
        _ if !receipt.pending.is_empty() => format!(
            "pending: the purge is logged, and a daemon applies it to {} as soon as it can; {keys} removed so far",
            receipt.pending.join(", ")
        ),
        Mode::Delete => format!("purged: {keys} removed, version {version}"),
        Mode::Refresh if receipt.removed == 0 => {
            format!("refreshed: no older value is left, version {version}")
        }
        Mode::Refresh => format!(
            "refreshed: no older value is left; {keys} removed that no job replaced, version {version}"
        ),
    }];
    lines.extend(
        receipt
            .sample
            .iter()
            .flatten()
            .chain(&receipt.error)
            .map(|line| format!("  {}", printable(line))),
    );
    lines.extend(receipt.note.iter().map(|note| format!("note: {note}")));
    lines.join("\n")
}
