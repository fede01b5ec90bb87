//! The settings. A test holds them against those that the configuration's reader asks for.

use super::Form::{
    self, Duration, DurationOr, Flag, Headers, List, Named, OneOf, Other, Secret, Text, Texts,
    Whole,
};
use super::{Setting, Table};

const CA_FILE: Setting = Setting("ca_file", Text, "the system's", "Certificates to trust, in PEM");
const USERNAME: Setting = Setting("username", Text, "that in the URL", "The user to log in as");
const PASSWORD: Setting = Setting("password", Secret, "that in the URL", "That user's password");
const HEADERS: Setting =
    Setting("headers", Headers, "", "HTTP: [headers](urls.md#requests) that go to that host alone");
const RATE: Setting = Setting(
    "max_requests_per_second",
    Whole,
    "no limit",
    "HTTP: for one host, over all jobs of a process",
);
const REQUEST_TIMEOUT: Setting = Setting(
    "request_timeout",
    Duration,
    "`\"30s\"`",
    "HTTP: for a whole page; for JSON and sitemaps, the longest silence",
);
const MAX_BODY: Setting = Setting(
    "max_body",
    Text,
    "`\"512MiB\"`; `\"16MiB\"` for a page to store",
    "HTTP: the largest answer, as it is sent and decompressed",
);

#[rustfmt::skip]
pub(super) const TABLES: &[Table] = &[
    Table { path: "", settings: &[
        Setting("state", Secret, "`\"sqlite://state/preheat.db\"`", "The [state database](architecture.md#the-state-database): a SQLite file, or `postgres://…`"),
        Setting("namespace", Text, "`\"preheat\"`", "Starts every key of preheat's own. Installations that share a cache need one each"),
        Setting("max_concurrent_runs", Whole, "`8`", "Runs at once, in one process"),
        Setting("admin", Form::Table("admin"), "", "The API and the dashboard"),
        Setting("sources", Named("sources.NAME"), "", "The databases and APIs that jobs read"),
        Setting("caches", Named("caches.NAME"), "", "The caches that jobs write"),
        Setting("webhooks", Named("webhooks.NAME"), "", "Where events are posted"),
        Setting("jobs", Named("jobs.NAME"), "", "What the caches should hold"),
    ] },
    Table { path: "admin", settings: &[
        Setting("listen", Text, "`\"127.0.0.1:7171\"`", "Where the daemon answers [HTTP](api.md), and the commands find it"),
        Setting("token", Secret, "[generated](api.md#tokens)", "May do everything"),
        Setting("reader_token", Secret, "", "May change nothing"),
        Setting("tls_cert", Text, "", "A PEM file that turns on HTTPS"),
        Setting("tls_key", Text, "", "Its key"),
    ] },
    Table { path: "sources.NAME", settings: &[
        Setting("url", Secret, "required", "That of a [database](sources.md) or an [API](json.md)"),
        USERNAME, PASSWORD, CA_FILE,
        Setting("primary_url", Secret, "", "The [primary](sources.md#replicas), where `url` is a replica"),
        Setting("max_concurrent", Whole, "`4`", "Queries or requests at once, over all jobs of a process"),
        Setting("max_rows_per_second", Whole, "no limit", "A [limit](sources.md#limits) over all jobs of a process"),
        Setting("max_retained_wal", Text, "`\"2GiB\"`", "What its [replication slot](changes.md#the-slot) may hold back; at least `\"16MB\"`"),
        HEADERS, RATE, REQUEST_TIMEOUT, MAX_BODY,
    ] },
    Table { path: "caches.NAME", settings: &[
        Setting("url", Secret, "required", "That of [Redis, Sentinels or Memcached](caches.md)"),
        USERNAME, PASSWORD, CA_FILE,
        Setting("sentinel_username", Text, "", "The user at the [Sentinels](caches.md#sentinel)"),
        Setting("sentinel_password", Secret, "", "That user's password"),
        Setting("sentinel_tls", Flag, "as the primary", "Whether the Sentinels have TLS"),
        Setting("sentinel_ca_file", Text, "`ca_file`", "Certificates to trust there"),
        Setting("hashing", OneOf(&["ketama_weighted", "ketama"]), "`\"ketama_weighted\"`", "How [Memcached](caches.md#memcached) servers share the keys"),
    ] },
    Table { path: "webhooks.NAME", settings: &[
        Setting("url", Secret, "required", "Where [events](events.md#webhooks) are posted"),
        Setting("secret", Secret, "", "Signs them"),
        CA_FILE,
    ] },
    Table { path: "jobs.NAME", settings: &[
        Setting("type", OneOf(&["string", "hash", "array", "set", "zset", "list", "bloom", "url"]), "`\"string\"`", "What it makes: [keys](values.md), a [filter](bloom.md) or [requests](urls.md)"),
        Setting("source", Text, "the only one", "The name of its source"),
        Setting("caches", Texts, "the only one", "The names of [one or several](availability.md#several-caches) caches"),
        Setting("for_each", Other(&["object"]), "", "Lists of values. It [makes a job](configuration.md#one-job-for-each-tenant) for each"),
        Setting("query", Text, "required on a database", "One statement that returns rows"),
        Setting("key", Text, "required but for URLs", "A [template](values.md#templates), such as `\"product:{id}\"`. Two jobs of one cache may not have keys of one shape"),
        Setting("value", Text, "the row as JSON", "A template for a string's bytes, a member or a filter's item"),
        Setting("score", Text, "", "A sorted set's score column"),
        Setting("omit", Texts, "", "Columns to leave out of the value"),
        Setting("tags", Texts, "", "Templates to [purge](purges.md#selectors) by, shared between jobs"),
        Setting("ttl", DurationOr("never"), "required but for filters and URLs", "How long a key lives after each run, or `\"never\"`"),
        Setting("jitter", Duration, "`\"10%\"`", "Up to this is added to each key's `ttl`: a duration, or a share of `ttl`"),
        Setting("every", Duration, "before the keys expire", "The time from one [run](schedules.md)'s start to the next"),
        Setting("cron", Text, "", "In its place: five fields, or six with seconds first"),
        Setting("peaks", List("jobs.NAME.peaks"), "", "[When traffic arrives](schedules.md#peaks)"),
        Setting("timezone", Text, "`\"UTC\"`", "An IANA zone, for `cron` and `peaks`"),
        Setting("priority", Whole, "`0`", "Up to ±1,000,000. [Higher goes first](schedules.md#order)"),
        Setting("after", Texts, "", "Jobs that finish before it, when they are due too"),
        Setting("timeout", Duration, "`\"1h\"`", "The limit for one run, with any wait for the source's `max_concurrent`"),
        Setting("prune", Flag, "`true`", "Remove keys whose rows are gone"),
        Setting("hold", DurationOr("manual"), "`\"5m\"`", "How long a [mass removal](promises.md#a-failure-keeps-the-last-good-data) waits, or `\"manual\"`"),
        Setting("stale_if_error", Duration, "not at all", "How long past their expiry its keys are [kept while it cannot run](sources.md#keeping-keys-meanwhile)"),
        Setting("follow", Other(&["array", "string", "object"]), "", "Tables whose [changes](changes.md#follow) refresh keys"),
        Setting("cursor", Text, "", "In its place, a rising column to [poll](changes.md) by"),
        Setting("poll", Duration, "`\"5s\"`", "How often to ask for newer rows"),
        Setting("overlap", Duration, "`\"10s\"`", "How far to look back for late commits"),
        Setting("lookup", Text, "", "The query for one key, with `:column` for its parts. It turns on [read-through](read-through.md)"),
        Setting("ranges", Other(&["object"]), "", "Read-through: bounds for the key's integer columns, as in `{ id = { min = 1 } }`"),
        Setting("guard", Text, "", "Read-through: a bloom job to ask first"),
        Setting("missing_ttl", Duration, "`\"1m\"`", "Read-through: how long it is remembered that a key has no row"),
        Setting("missing_value", Text, "", "Read-through: what such a key itself holds meanwhile"),
        Setting("backup", Form::Table("jobs.NAME.backup"), "", "A long-lived second copy of each key"),
        Setting("error_rate", Other(&["number", "string"]), "`0.001`", "Filters: the share of false positives"),
        Setting("capacity", Whole, "1.25 × the rows", "Filters: the items that it holds at that rate"),
        Setting("grace", Duration, "`\"10s\"`", "Filters: the longest time from an `add` to the commit of its row"),
        Setting("format", OneOf(&["bitmap", "redisbloom"]), "`\"bitmap\"`", "Filters: how it is stored"),
        Setting("path", Text, "", "[JSON](json.md): what comes after the source's `url`"),
        Setting("rows", Text, "`\"$\"`", "JSON: a JSONPath of the rows"),
        Setting("next", Text, "one page", "JSON: a JSONPath of the next page's URL, or `\"link\"`"),
        Setting("next_param", Text, "", "JSON: the parameter that takes what `next` finds, if that is a cursor"),
        Setting("url", Text, "", "[URL jobs](urls.md): a template over the rows"),
        Setting("sitemap", Text, "", "URL jobs: in its place, the URL of a sitemap"),
        Setting("variants", Other(&["array", "object"]), "`[{}]`", "URL jobs: sets of headers to request each URL with"),
        Setting("purge", Form::Table("jobs.NAME.purge"), "`true`; with a `key`, `false`", "URL jobs: whether or how to [purge the proxy](urls.md#purging)"),
        Setting("allow_hosts", Texts, "", "HTTP: other hosts that pages and sitemaps may be on"),
        Setting("max_concurrent", Whole, "`4`", "HTTP: requests at once to one host, over all jobs of a process"),
        HEADERS, RATE, REQUEST_TIMEOUT, MAX_BODY, CA_FILE,
    ] },
    Table { path: "jobs.NAME.peaks", settings: &[
        Setting("cron", Text, "", "When traffic arrives, again and again"),
        Setting("at", Text, "", "Or once, as in `\"2027-11-11T00:00:00+08:00\"`"),
        Setting("lasts", Duration, "required", "How long it stays"),
        Setting("lead", Duration, "by past runs", "How long before it the job runs"),
    ] },
    Table { path: "jobs.NAME.backup", settings: &[
        Setting("key", Text, "required", "The job's key with another beginning or end"),
        Setting("ttl", Duration, "required", "Longer than the job's"),
    ] },
    Table { path: "jobs.NAME.purge", settings: &[
        Setting("method", Text, "`\"PURGE\"`; with a `body`, `\"POST\"`", "The request's method"),
        Setting("url", Text, "`\"{url}\"`", "Where it goes. This and the next two may use `{url}`, `{host}` and `{path}`"),
        Setting("headers", Headers, "", "Its headers"),
        Setting("body", Other(&["object", "array", "string"]), "", "A table that is sent as JSON, or text"),
        Setting("max_concurrent", Whole, "`4`", "Requests at once to the host of `url`"),
        RATE,
    ] },
];
