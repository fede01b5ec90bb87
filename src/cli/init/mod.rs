//! `preheat init`

mod draft;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;
use url::Url;

use super::output::GREEN;
use super::{Context, Exit, Stop};
use crate::config::{CacheConfig, Endpoint, SourceConfig, reference};
use crate::model::Error;
use crate::source::Source;
use draft::{Connection, Draft};

const SCHEMA: &str = "preheat.schema.json";
const IN_A_PATH: &AsciiSet = &CONTROLS.add(b'%').add(b'?');

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// That of a database: postgres://…, mysql://… or sqlite://…. It may use ${VARIABLES}
    url: String,
    /// That of the cache
    #[arg(long, value_name = "URL", default_value = "redis://127.0.0.1:6379")]
    cache: String,
}

pub(super) async fn run(
    context: &Context,
    Arguments { url, cache }: Arguments,
) -> Result<Exit, Stop> {
    let path = context.config.clone().unwrap_or_else(|| "preheat.toml".into());
    if path.symlink_metadata().is_ok() {
        return Err(exists(&path).into());
    }
    let bad =
        |what: &'static str| move |error: Error| Stop::With(Exit::BadArguments, error.after(what));
    let config = SourceConfig::of_database(url.trim()).map_err(bad("the URL"))?;
    CacheConfig::check_url(cache.trim()).map_err(bad("--cache"))?;
    let source = Source::new("db", &config, &Default::default(), None);
    let tables = source.tables().await;
    source.close().await;
    let tables = tables?;
    if tables.is_empty() {
        let error = Error::permanent("the database has no table that this user may read");
        return Err(error
            .help("check the database's name in the URL, and the user's grants")
            .into());
    }

    let database = match &config.endpoint {
        // It counts from the file's folder.
        Endpoint::Sqlite(file) if path.parent() != Some(Path::new("")) => {
            let file = std::path::absolute(file).map_err(Error::permanent)?;
            format!("sqlite://{}", utf8_percent_encode(&file.to_string_lossy(), IN_A_PATH))
        }
        _ => url,
    };
    let connections =
        [without_password(&database, "DB_PASSWORD"), without_password(&cache, "CACHE_PASSWORD")];
    let draft = Draft::new(&connections, config.endpoint.dialect(), &tables);
    create(&path, &format!("#:schema ./{SCHEMA}\n{}", draft.text))?;
    let schema = path.with_file_name(SCHEMA);
    if schema.symlink_metadata().is_err() {
        create(&schema, &format!("{:#}\n", reference::schema()))?;
    }

    let variables = Vec::from_iter(connections.iter().filter_map(|connection| connection.variable));
    let result =
        json!({"path": path, "jobs": draft.jobs, "tables": tables.len(), "variables": variables});
    context.output.result(&result, || {
        describe(&path, &draft, tables.len(), &variables, context.config.as_ref())
    });
    Ok(Exit::Done)
}

/// `url`, with any password in it left to the `variable`.
fn without_password(url: &str, variable: &'static str) -> Connection {
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let is_written_out = |password: &str| !password.is_empty() && !is_variable(password);
    let (mut url, mut had_one) = (url.trim().to_owned(), false);
    if let Some((scheme, rest)) =
        url.split_once("://").filter(|(scheme, _)| !scheme.starts_with("sqlite"))
    {
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, host) = place.rsplit_once('@').unwrap_or(("", place));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let is_password = |pair: &&str| {
            let parsed = Url::parse(&format!("any:?{pair}")).ok();
            parsed.is_some_and(|url| {
                url.query_pairs().any(|(name, value)| {
                    ["password", "pass"].contains(&&*name) && is_written_out(&value)
                })
            })
        };
        let (passwords, others): (Vec<_>, Vec<_>) =
            query.split_terminator('&').partition(is_password);
        had_one = is_written_out(password) || !passwords.is_empty();
        let login = if is_written_out(password) { user } else { login };
        let [at, mark] = [(login.is_empty(), "@"), (others.is_empty(), "?")]
            .map(|(is_absent, sign)| if is_absent { "" } else { sign });
        url = format!("{scheme}://{login}{at}{host}{mark}{}", others.join("&"));
    }
    Connection { url, variable: had_one.then_some(variable) }
}

/// The file appears whole or not at all, and never in place of another.
fn create(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        std::fs::create_dir_all(path.with_file_name(""))?;
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut file =
            tempfile::Builder::new().permissions(mode).tempfile_in(path.with_file_name("."))?;
        file.write_all(text.as_bytes())?;
        file.persist_noclobber(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => exists(path),
        _ => Error::permanent(format!("cannot write {}: {error}", path.display())),
    })
}

fn exists(path: &Path) -> Error {
    Error::permanent(format!("{} exists already", path.display()))
        .help("move it away, or name another file with --config")
}

fn describe(
    path: &Path,
    draft: &Draft,
    tables: usize,
    variables: &[&str],
    given: Option<&PathBuf>,
) -> String {
    let preheat =
        given.map_or("preheat".into(), |path| format!("preheat --config {}", path.display()));
    let exports = String::from_iter(variables.iter().map(|name| format!("  export {name}=…\n")));
    format!(
        "{GREEN}wrote {}{GREEN:#}, with a job for {} of {tables} tables. Read it, delete the jobs that you do not need, and then:\n\n\
         {exports}  {preheat} check --connect\n  {preheat} plan\n  {preheat} run\n\n\
         While that runs, `{preheat} dashboard` prints a link to it.",
        path.display(),
        draft.jobs,
    )
}
