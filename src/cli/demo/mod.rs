//! `preheat demo`: the example jobs on a sample shop, in a folder that goes when the demo does.

mod server;
mod shop;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use super::output::BOLD;
use super::{Context, Exit, Stop};
use crate::daemon::{self, Signals};
use crate::model::{Error, Status};
use server::Server;
use shop::Shop;

/// The files of `jobs/`, inside the binary so that the demo needs no checkout.
const JOBS: [(&str, &str); 4] = [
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
    let engine = Context { config: Some(config.clone()), output }.engine()?;
    let mut unannounced = engine.catalog().jobs.len();
    let mut no_reloads = Signals::default();
    let daemon = daemon::run(engine, &mut signals, &mut no_reloads, |report| {
        if report.status != Status::Ok || report.counts.changed() > 0 {
            output.report(report);
        }
        unannounced = unannounced.wrapping_sub(1);
        if unannounced == 0 {
            output.note(suggestions(&server, &config, admin));
        }
    });
    let outcome = tokio::select! {
        outcome = daemon => outcome,
        outcome = shop.trade() => outcome,
    };
    server.stop().await;
    folder.close().map_err(cannot)?;
    Ok(outcome.map(|()| Exit::Done)?)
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
    JOBS.iter().try_for_each(|(name, text)| std::fs::write(folder.join("jobs").join(name), text))
}

fn suggestions(server: &Server, config: &Path, admin: u16) -> String {
    let redis = format!("{} -p {}", server.client, server.port);
    let preheat = std::env::args().next().unwrap_or_else(|| "preheat".into());
    let config = config.display();
    format!(
        "
{BOLD}The cache is warm, and the shop's prices and sales keep changing. In another terminal, try:{BOLD:#}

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
  curl http://127.0.0.1:{admin}/metrics

Runs that change something show below. Ctrl-C stops the demo and removes all that it made.
"
    )
}
