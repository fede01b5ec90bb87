//! nginx and Varnish.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use super::process::{Server, folder, free_port, program, unprivileged};

pub struct Proxy {
    #[allow(dead_code, reason = "the tests only need it to live")]
    pub server: Server,
    /// As in `http://127.0.0.1:12345`.
    pub url: String,
}

impl Proxy {
    /// With `settings` in its `server` block. A path there counts from the server's folder.
    pub fn nginx(settings: &str) -> Self {
        let (home, port) = (folder(), free_port());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|kind| format!("{kind}_temp_path {kind};")).concat();
        let all = format!(
            "daemon off; pid pid; events {{}}
             http {{
                 access_log off; keepalive_requests 100000000; {temporary}
                 proxy_cache_path cache keys_zone=pages:1m;
                 server {{ listen 127.0.0.1:{port}; {settings} }}
             }}"
        );
        std::fs::write(home.join("nginx.conf"), all).unwrap();
        let mut run = Command::new(program(&["nginx"]));
        run.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&home);
        Self::start(home, port, &run)
    }

    /// It keeps the pages of the server at `origin`, and fetches one anew for `X-Refresh: 1`.
    pub fn caching_nginx(origin: u16) -> Self {
        Self::nginx(&format!(
            "location / {{
                 proxy_pass http://127.0.0.1:{origin}; proxy_cache pages; proxy_cache_valid 200 1h;
                 proxy_cache_valid 301 302 404 410 1m;
                 proxy_cache_key $request_uri$http_accept_encoding; proxy_ignore_headers Vary;
                 proxy_cache_bypass $http_x_refresh; add_header X-Cache-Status $upstream_cache_status;
             }}"
        ))
    }

    /// It keeps the pages of the server at `origin`, and drops one for `PURGE`.
    pub fn varnish(origin: u16) -> Self {
        let (home, port) = (folder(), free_port());
        let rules = format!(
            r#"vcl 4.1;
            backend origin {{ .host = "127.0.0.1"; .port = "{origin}"; }}
            sub vcl_recv {{ if (req.method == "PURGE") {{ return (purge); }} }}"#
        );
        std::fs::write(home.join("rules.vcl"), rules).unwrap();
        let mut run = Command::new(program(&["varnishd"]));
        run.args(["-F", "-j", "none", "-T", "none", "-s", "malloc,32m", "-t", "3600"]);
        run.args(["-p", "thread_pool_min=10", "-a", &format!("127.0.0.1:{port}")]);
        run.arg("-f").arg(home.join("rules.vcl")).arg("-n").arg(home.join("work"));
        Self::start(home, port, &run)
    }

    fn start(home: PathBuf, port: u16, run: &Command) -> Self {
        let server = Server::start(unprivileged(home), "TERM", run);
        server.wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { server, url: format!("http://127.0.0.1:{port}") }
    }
}
