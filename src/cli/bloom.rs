//! `preheat bloom`

use serde_json::json;

use super::{Context, Exit};
use crate::cache::{ADD, CHECK};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print the Lua for applications: KEYS[1] is the filter, and ARGV the items
    Script {
        script: Script,
        /// The filter's format. Each script serves both, so a job can change it
        #[arg(long, value_parser = ["bitmap", "redisbloom"], ignore_case = true)]
        format: Option<String>,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Script {
    /// Returns 0 for each item that is surely no member, and 1 for the others
    Check,
    /// Adds items; call it before their rows are committed
    Add,
}

pub(super) fn run(context: &Context, Command::Script { script, .. }: Command) -> Exit {
    let lua = match script {
        Script::Check => CHECK,
        Script::Add => ADD,
    };
    context.output.result(&json!({ "script": lua }), || lua.trim_end().to_owned());
    Exit::Done
}
