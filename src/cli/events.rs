//! `preheat events`

use eventsource_stream::Eventsource;
use futures_util::StreamExt;
use reqwest::Method;

use super::client::Client;
use super::output::printable;
use super::{Context, Exit, Stop};
use crate::model::{Error, Event, Scope, Time};

/// How many of an event's keys people are shown.
const SHOWN: usize = 5;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Start after this version; 0 for all that are kept [default: with the next event]
    #[arg(long, value_name = "VERSION")]
    after: Option<i64>,
}

pub(super) async fn run(context: &Context, Arguments { after }: Arguments) -> Result<Exit, Stop> {
    let client = Client::new(context)?;
    let query = Vec::from_iter(after.map(|after| ("after", after.to_string())));
    let mut messages = client
        .send(client.request(Method::GET, &["events"], &query))
        .await?
        .bytes_stream()
        .eventsource();
    let mut last = after;
    while let Some(Ok(message)) = messages.next().await {
        let event: Event = serde_json::from_str(&message.data).map_err(Error::permanent)?;
        if !context.output.result(&event, || describe(&event)) {
            return Ok(Exit::Done);
        }
        last = Some(event.version);
    }
    let resume = last.map_or_else(String::new, |version| format!(" --after {version}"));
    Err(Error::passing("the daemon ended the stream")
        .help(format!("go on with `preheat events{resume}`"))
        .into())
}

fn describe(Event { version, notice, .. }: &Event) -> String {
    let scope = match &notice.scope {
        Scope::Prefix(prefix) if prefix.is_empty() => "everything".into(),
        Scope::Prefix(prefix) => format!("all that starts with {prefix}"),
        Scope::Keys(keys) if keys.len() > SHOWN => {
            format!("{} and {} more", keys[..SHOWN].join(" "), keys.len() - SHOWN)
        }
        Scope::Keys(keys) => keys.join(" "),
    };
    let time = Time::from_timestamp_micros(*version).unwrap_or_default().format("%F %T");
    format!(
        "{version}  {time}  {:7}  {}  {}",
        notice.reason.to_string(),
        notice.job.as_deref().unwrap_or("-"),
        printable(&scope)
    )
}
