//! `preheat demo`: the example jobs on a sample shop, in a folder that goes when the demo does.

mod server;
mod shop;
mod tour;

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use chrono::Utc;
use tokio::sync::Notify;

use super::client::Client;
use super::output::BOLD;
use super::{Context, Exit, Stop};
use crate::daemon::{self, Signals};
use crate::model::{Error, Status, Trigger};
use server::Server;
use shop::Shop;

/// Files of `jobs/`, inside the binary so that the demo needs no checkout.
const JOBS: [(&str, &str); 6] = [
    ("flash_sale.toml", include_str!("../../../jobs/flash_sale.toml")),
    ("user_ids.toml", include_str!("../../../jobs/user_ids.toml")),
    ("products.toml", include_str!("../../../jobs/products.toml")),
    ("categories.toml", include_str!("../../../jobs/categories.toml")),
    ("leaderboard.toml", include_str!("../../../jobs/leaderboard.toml")),
    ("settings.toml", include_str!("../../../jobs/settings.toml")),
];

pub(super) async fn run(context: &Context) -> Result<Exit, Stop> {
    let cannot = |error: io::Error| Error::permanent(error).within("cannot set the demo up");
    let (mut signals, output) = (Signals::catch_with_hangup()?, context.output);
    let folder = tempfile::Builder::new().prefix("preheat-demo-").tempdir().map_err(cannot)?;
    let shop = Shop::open(&folder.path().join("shop.db"))?;
    let server = Server::start(folder.path(), free_port(0).map_err(cannot)?).await?;
    let admin = free_port(7171).or_else(|_| free_port(0)).map_err(cannot)?;
    configure(folder.path(), server.port, admin).map_err(cannot)?;

    let config = folder.path().join("preheat.toml");
    let context = Context { config: Some(config.clone()), output };
    let (engine, warm) = (context.engine()?, Notify::new());
    let mut cold =
        HashSet::<_>::from_iter(engine.catalog().jobs.iter().map(|job| job.name.clone()));
    let mut no_reloads = Signals::default();
    let daemon = daemon::run(engine, &mut signals, &mut no_reloads, |report| {
        if report.status != Status::Ok
            || report.trigger != Trigger::Schedule
            || report.counts.created > 0
        {
            output.report(report);
        }
        if cold.remove(&report.job) && cold.is_empty() {
            warm.notify_one();
        }
    });
    let tour = async {
        warm.notified().await;
        output.note(suggestions(&server, &config, &Client::new(&context)?.dashboard()));
        tour::give(&context, &server).await?;
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = daemon => outcome.map_err(Stop::from),
        outcome = shop.trade() => outcome.map_err(Stop::from),
        outcome = tour => outcome,
    };
    server.stop().await;
    folder.close().map_err(cannot)?;
    outcome.map(|()| Exit::Done)
}

/// `wanted` if it is free, or for 0 any free port.
fn free_port(wanted: u16) -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, wanted))?.local_addr()?.port())
}

fn configure(folder: &Path, redis: u16, admin: u16) -> io::Result<()> {
    let main = format!(
        "[admin]\nlisten = \"127.0.0.1:{admin}\"\n\n\
         [sources.shop]\nurl = \"sqlite://shop.db\"\n\n\
         [caches.main]\nurl = \"redis://127.0.0.1:{redis}\"\n"
    );
    std::fs::write(folder.join("preheat.toml"), main)?;
    std::fs::create_dir(folder.join("jobs"))?;
    let (at, lead) = ((Utc::now() + tour::UNTIL_PEAK).to_rfc3339(), tour::LEAD.as_secs());
    let soon = format!("peaks = [{{ at = \"{at}\", lasts = \"10m\", lead = \"{lead}s\" }}]");
    JOBS.iter().try_for_each(|(name, text)| {
        let lines = text.lines().map(|line| if line.starts_with("peaks") { &soon } else { line });
        std::fs::write(folder.join("jobs").join(name), Vec::from_iter(lines).join("\n"))
    })
}

fn suggestions(server: &Server, config: &Path, dashboard: &str) -> String {
    let redis = format!("{} -p {}", server.client, server.port);
    let preheat = std::env::args().next().unwrap_or_else(|| "preheat".into());
    let config = config.display();
    format!(
        "
{BOLD}The cache is warm, and the shop's prices and sales keep changing. Open the dashboard:{BOLD:#}

  {dashboard}

{BOLD}Or in another terminal, try:{BOLD:#}

  {redis} get product:7
  {redis} ttl product:7
  {redis} zrange bestsellers 0 4 rev withscores
  {redis} hgetall setting:shipping
  {redis} del product:7      # the next run puts it back
  {preheat} --config {config} plan --diff 3
  {preheat} --config {config} status
  {preheat} --config {config} explain product:7
  {preheat} --config {config} purge --tag category:3
  {preheat} --config {config} events

A purge, a flush and a flash sale follow within a minute. Ctrl-C stops the demo and removes all that it made.
"
    )
}
