//! The command line.

mod bloom;
mod check;
mod client;
mod control;
mod demo;
mod events;
mod init;
mod jobs;
mod log;
mod manual;
mod output;
mod plan;
mod purge;
mod run;
mod schedule;
mod slot;
mod status;
mod warm;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};

use crate::config::{self, Catalog, Problem};
use crate::engine::Engine;
use crate::model::Error;
use output::Output;

/// Keeps Redis and HTTP caches warm from SQL or an API.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, 1 failed, held or pending, 2 bad arguments, 78 bad configuration."
)]
struct Arguments {
    /// The main configuration file [default: ./preheat.toml, else /etc/preheat/preheat.toml]
    #[arg(long, short, global = true, env = "PREHEAT_CONFIG", value_name = "PATH")]
    config: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first configuration from a database's tables
    Init(init::Arguments),
    /// Run the daemon, which keeps every job's keys fresh
    Run,
    /// Run jobs now, in this process
    Warm(warm::Arguments),
    /// Show what a run would create, update and remove, and write nothing
    Plan(plan::Arguments),
    /// Validate the configuration
    Check(check::Arguments),
    /// List the coming runs
    Schedule(schedule::Arguments),
    /// What applications need to use Bloom filters
    #[command(subcommand)]
    Bloom(bloom::Command),
    /// The replication slots that `follow` keeps in PostgreSQL
    #[command(subcommand)]
    Slot(slot::Command),
    /// Run the daemon on a sample shop and a private Redis
    Demo,
    /// Show the daemon's jobs
    Status(status::Arguments),
    /// Print a link that opens the daemon's dashboard, signed in
    Dashboard,
    /// Show a job's last runs
    Runs { job: String },
    /// Show a key's job, TTL, last purge and next refresh, and whether it matches the source
    Explain {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        key: String,
    },
    /// Follow the invalidation events
    Events(events::Arguments),
    /// Have the daemon run jobs now
    Trigger(control::Trigger),
    /// Cancel the daemon's run of a job
    Cancel { job: String },
    /// Keep the daemon from running jobs or from reading a source, also after a restart
    Pause(control::Pause),
    /// End a pause
    Resume(control::Choice),
    /// Remove keys for good, and have their jobs read them again
    Purge(purge::Arguments),
    /// Print a JSON Schema of the configuration, for editors
    Schema {
        /// Print every setting for people to read instead
        #[arg(long)]
        markdown: bool,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadArguments = 2,
    /// `EX_CONFIG`, on which systemd can be told not to restart.
    BadConfiguration = 78,
}

/// Why a command ended early.
enum Stop {
    With(Exit, Error),
    /// The cause has been shown.
    Shown(Exit),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::With(Exit::Failed, error)
    }
}

/// What every command starts from.
struct Context {
    config: Option<PathBuf>,
    output: Output,
}

impl Context {
    fn engine(&self) -> Result<Arc<Engine>, Stop> {
        self.catalog().map(Engine::new)
    }

    /// Loads the configuration, and shows whatever is wrong with it.
    fn catalog(&self) -> Result<Catalog, Stop> {
        let catalog = Catalog::load(&self.path()?, chrono::Utc::now())
            .map_err(|problems| self.refuse(&problems))?;
        self.output.warnings(&catalog.warnings);
        Ok(catalog)
    }

    /// The main configuration file.
    fn path(&self) -> Result<PathBuf, Stop> {
        config::locate(self.config.clone())
            .map_err(|error| Stop::With(Exit::BadConfiguration, error))
    }

    fn refuse(&self, problems: &[Problem]) -> Stop {
        self.output.problems(problems);
        Stop::Shown(Exit::BadConfiguration)
    }
}

pub fn main() -> ExitCode {
    let Arguments { config, json, command } = Arguments::parse();
    // sqlx, redis and reqwest all take the process's provider. It fails only if there is one already.
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    log::start(json);
    if matches!(command, Command::Run) {
        crate::daemon::share_arenas();
    }
    let context = Context { config, output: Output { json } };
    let outcome = match tokio::runtime::Runtime::new() {
        Ok(runtime) => {
            let outcome = runtime.block_on(dispatch(command, &context));
            // A name lookup that hangs must not keep the process.
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Error::permanent(error).within("cannot start").into()),
    };
    ExitCode::from(match outcome {
        Ok(exit) | Err(Stop::Shown(exit)) => exit,
        Err(Stop::With(exit, error)) => {
            context.output.error(error);
            exit
        }
    } as u8)
}

async fn dispatch(command: Command, context: &Context) -> Result<Exit, Stop> {
    match command {
        Command::Init(arguments) => init::run(context, arguments).await,
        Command::Run => run::run(context).await,
        Command::Schema { markdown } => Ok(manual::schema(markdown)),
        Command::Dashboard => status::dashboard(context),
        Command::Warm(arguments) => warm::run(context, arguments).await,
        Command::Plan(arguments) => plan::run(context, arguments).await,
        Command::Check(arguments) => check::run(context, arguments).await,
        Command::Schedule(arguments) => schedule::run(context, arguments).await,
        Command::Completions { shell } => Ok(manual::completions(shell)),
        Command::Man { folder } => manual::man(&folder),
        Command::Bloom(command) => Ok(bloom::run(context, command)),
        Command::Slot(command) => slot::run(context, command).await,
        Command::Demo => demo::run(context).await,
        Command::Status(arguments) => status::status(context, arguments).await,
        Command::Runs { job } => status::runs(context, job).await,
        Command::Explain { key } => status::explain(context, key).await,
        Command::Events(arguments) => events::run(context, arguments).await,
        Command::Trigger(arguments) => control::trigger(context, arguments).await,
        Command::Cancel { job } => {
            control::each(context, control::Choice { jobs: vec![job], source: None }, "cancel", &[])
                .await
        }
        Command::Pause(arguments) => control::pause(context, arguments).await,
        Command::Resume(choice) => control::resume(context, choice).await,
        Command::Purge(arguments) => purge::run(context, arguments).await,
    }
}
