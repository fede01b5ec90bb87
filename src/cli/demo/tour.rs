//! What the demo does of its own accord, once the cache is warm.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::time::sleep;

use super::server::Server;
use crate::cli::client::Client;
use crate::cli::output::BOLD;
use crate::cli::{Context, Stop};
use crate::engine::Receipt;

/// From the start until the flash sale, and from its run until then.
pub(super) const UNTIL_PEAK: Duration = Duration::from_secs(60);
pub(super) const LEAD: Duration = Duration::from_secs(20);
/// Time to open the dashboard, and to see what has happened.
const PAUSE: Duration = Duration::from_secs(8);

pub(super) async fn give(context: &Context, server: &Server) -> Result<(), Stop> {
    let (client, say) = (Client::new(context)?, |text: &str| {
        context.output.note(format_args!("\n{BOLD}{text}{BOLD:#}"))
    });
    sleep(PAUSE).await;
    let purge =
        client.request(Method::POST, &["purge"], &[]).json(&json!({"tags": ["category:3"]}));
    let Receipt { removed, .. } = client.json(purge).await?;
    say(&format!(
        "A purge of the tag category:3 has removed {removed} keys. Their jobs read them again at once."
    ));

    sleep(PAUSE).await;
    say("Now Redis loses everything. preheat notices, makes the purge again and refills it.");
    server.flush().await?;

    sleep(PAUSE).await;
    say(
        "The flash sale is next: its job runs 20 seconds before the peak, and its keys outlive it.",
    );
    Ok(())
}
