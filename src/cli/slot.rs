//! `preheat slot`

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use super::{Context, Exit, Stop};
use crate::engine::Engine;
use crate::model::Error;
use crate::source::changes::{Slot, Usage};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show each slot, and the WAL that it holds back
    List,
    /// Drop a source's slot, and so free its WAL. The daemon makes another, and runs the jobs in full
    Drop {
        source: String,
        /// Another slot of its database, as `list` shows it
        #[arg(long)]
        name: Option<String>,
    },
}

#[derive(Serialize)]
struct Listed<'a> {
    source: &'a str,
    #[serde(flatten)]
    usage: Usage,
}

pub(super) async fn run(context: &Context, command: Command) -> Result<Exit, Stop> {
    let engine = context.engine()?;
    let within = |source: &str, error: Error| error.within(format_args!("source `{source}`"));
    match command {
        Command::List => {
            let (mut listed, mut exit) = (Vec::new(), Exit::Done);
            for (source, mut slot) in slots(&engine) {
                match slot.all().await {
                    Ok(all) => listed.extend(all.into_iter().map(|usage| Listed { source, usage })),
                    Err(error) => {
                        context.output.error(within(source, error));
                        exit = Exit::Failed;
                    }
                }
                slot.close().await;
            }
            context.output.table(
                &listed,
                ["SOURCE", "SLOT", "RETAINED", "LAG", "READER"],
                |Listed { source, usage }| {
                    let [retained, lag] = [usage.retained_bytes, usage.lag_bytes]
                        .map(|bytes| ByteSize(bytes).to_string());
                    [
                        source.to_string(),
                        usage.slot.clone(),
                        retained,
                        lag,
                        usage.reader.clone().unwrap_or("-".into()),
                    ]
                },
            );
            Ok(exit)
        }
        Command::Drop { source, name } => {
            let Some((_, mut slot)) = slots(&engine).find(|(name, _)| *name == source) else {
                let error = Error::permanent(format!("there is no PostgreSQL source `{source}`"));
                return Err(Stop::With(Exit::BadArguments, error.help("see `preheat slot list`")));
            };
            if let Some(name) = name {
                if !slot
                    .all()
                    .await
                    .map_err(|error| within(&source, error))?
                    .iter()
                    .any(|usage| usage.slot == name)
                {
                    let error = Error::permanent(format!(
                        "source `{source}` has no slot `{name}` of preheat's"
                    ));
                    return Err(Stop::With(
                        Exit::BadArguments,
                        error.help("see `preheat slot list`"),
                    ));
                }
                slot = slot.renamed(&name);
            }
            let dropped = slot.remove().await.map_err(|error| within(&source, error))?;
            context.output.result(
                &json!({ "source": source, "slot": slot.name(), "dropped": dropped }),
                || {
                    if dropped {
                        format!("dropped {}", slot.name())
                    } else {
                        format!("source `{source}` has no slot")
                    }
                },
            );
            slot.close().await;
            Ok(Exit::Done)
        }
    }
}

fn slots(engine: &Engine) -> impl Iterator<Item = (&str, Slot)> {
    let namespace = &engine.catalog().namespace;
    engine
        .sources()
        .iter()
        .filter_map(move |(name, source)| Some((&**name, source.slot(namespace)?)))
}
