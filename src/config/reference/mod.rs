//! Every setting, described once: for editors as a JSON Schema, and for people as docs/reference.md.

mod settings;

use std::fmt::Write;

use serde_json::{Map, Value, json};

use settings::TABLES;

struct Table {
    /// As in `jobs.NAME`.
    path: &'static str,
    settings: &'static [Setting],
}

/// Its name, its form, its default and its meaning. The last two are Markdown.
struct Setting(&'static str, Form, &'static str, &'static str);

#[derive(Clone, Copy)]
enum Form {
    Text,
    /// Text that has a `_file` twin.
    Secret,
    Texts,
    Duration,
    /// A duration, or this word.
    DurationOr(&'static str),
    OneOf(&'static [&'static str]),
    Whole,
    Flag,
    /// It has a `_file` twin too.
    Headers,
    /// That of this path.
    Table(&'static str),
    /// Tables of this path, by their names or as a list.
    Named(&'static str),
    List(&'static str),
    /// Its meaning says what it is, and these are its types in JSON.
    Other(&'static [&'static str]),
}

impl Setting {
    fn has_twin(&self) -> bool {
        matches!(self.1, Form::Secret | Form::Headers)
    }
}

/// A JSON Schema of the main file and of the files in `jobs/`.
pub fn schema() -> Value {
    let mut schema = table_schema("");
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "preheat".into();
    schema
}

fn table_schema(path: &str) -> Value {
    let mut properties = Map::new();
    for setting in TABLES.iter().filter(|table| table.path == path).flat_map(|table| table.settings)
    {
        let Setting(name, form, default, meaning) = *setting;
        let mut schema = form.schema();
        let default =
            if default.is_empty() { String::new() } else { format!(". Default: {default}") };
        schema["description"] = without_links(&format!("{meaning}{default}")).into();
        properties.insert(name.into(), schema);
        if setting.has_twin() {
            let description = format!("A file that holds `{name}`");
            properties.insert(
                format!("{name}_file"),
                json!({"type": "string", "description": description}),
            );
        }
    }
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

impl Form {
    fn schema(self) -> Value {
        let durations = ["30s", "5m", "1h", "7d"];
        match self {
            Self::Text | Self::Secret => json!({"type": "string"}),
            Self::Texts => json!({"type": ["array", "string"], "items": {"type": "string"}}),
            Self::Duration => json!({"type": "string", "examples": durations}),
            Self::DurationOr(word) => {
                json!({"type": "string", "examples": ([&durations[..], &[word]].concat())})
            }
            Self::OneOf(words) => json!({"enum": words}),
            Self::Whole => json!({"type": "integer"}),
            Self::Flag => json!({"type": "boolean"}),
            Self::Headers => json!({"type": "object", "additionalProperties": {"type": "string"}}),
            Self::Table(path @ "jobs.NAME.purge") => {
                json!({"anyOf": [table_schema(path), {"type": "boolean"}]})
            }
            Self::Table(path) => table_schema(path),
            Self::Named(path) => {
                json!({"type": "object", "additionalProperties": table_schema(path)})
            }
            Self::List(path) => {
                json!({"anyOf": [{"type": "array", "items": table_schema(path)}, table_schema(path)]})
            }
            Self::Other(types) => json!({"type": types}),
        }
    }
}

/// `[words](target)` as `words`.
fn without_links(markdown: &str) -> String {
    let (mut text, mut rest) = (String::new(), markdown);
    while let Some((before, after)) = rest.split_once("](") {
        let (outside, words) = before.rsplit_once('[').unwrap_or((before, ""));
        text.extend([outside, words]);
        rest = after.split_once(')').map_or("", |(_, rest)| rest);
    }
    text + rest
}

/// The page docs/reference.md.
pub fn markdown() -> String {
    let mut page = String::from(
        "# Every setting\n\n\
         `preheat schema --markdown` prints this page. [Configuration](configuration.md) has the files, durations and secrets.\n",
    );
    for Table { path, settings } in TABLES {
        let title = if path.is_empty() { "Top level".into() } else { format!("`[{path}]`") };
        _ = write!(page, "\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n");
        for setting @ Setting(name, form, default, meaning) in *settings {
            let twin = if setting.has_twin() { format!(", `{name}_file`") } else { String::new() };
            let words = match form {
                Form::OneOf(words) => format!(". One of `{}`", words.join("`, `")),
                _ => String::new(),
            };
            _ = writeln!(page, "| `{name}`{twin} | {default} | {meaning}{words} |");
        }
    }
    page
}
