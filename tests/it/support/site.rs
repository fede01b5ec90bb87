//! A web application of the test's own making, which notes what it is asked.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With the query.
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
    pub at: Instant,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

type Rest = Box<dyn FnOnce(&mut TcpStream) + Send>;

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    rest: Option<Rest>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into(), rest: None }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self::new(200, body)
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    /// It then has no length, and ends with the connection when `rest` has written what it will.
    pub fn then(self, rest: impl FnOnce(&mut TcpStream) + Send + 'static) -> Self {
        Self { rest: Some(Box::new(rest)), ..self }
    }
}

type Handler = Arc<dyn Fn(&Request) -> Reply + Send + Sync>;

#[derive(Clone)]
pub struct Site {
    pub port: u16,
    /// As in `http://127.0.0.1:12345`.
    pub url: String,
    handler: Arc<Mutex<Handler>>,
    requests: Arc<Mutex<Vec<Request>>>,
    /// How many requests it is working on, and the most that it ever was.
    busy: Arc<[AtomicUsize; 2]>,
}

impl Site {
    pub fn start(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, handler) = (listener.local_addr().unwrap().port(), Arc::new(handler) as Handler);
        let (url, (requests, busy)) = (format!("http://127.0.0.1:{port}"), Default::default());
        let site = Self { port, url, handler: Arc::new(handler.into()), requests, busy };
        let serving = site.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let site = serving.clone();
                std::thread::spawn(move || site.serve(stream));
            }
        });
        site
    }

    pub fn answer(&self, handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        *self.handler.lock().unwrap() = Arc::new(handler);
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Those since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// Of those since the last call, in order.
    pub fn take_paths(&self) -> Vec<String> {
        let mut paths = Vec::from_iter(self.take_requests().into_iter().map(|it| it.path));
        paths.sort();
        paths
    }

    pub fn most_at_once(&self) -> usize {
        self.busy[1].load(SeqCst)
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(stream.try_clone().ok()?);
        loop {
            let mut lines =
                (&mut reader).lines().map_while(Result::ok).take_while(|it| !it.is_empty());
            let first = lines.next()?;
            let header = |line: String| {
                line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
            };
            let headers: HashMap<_, _> = lines.filter_map(header).collect();
            let (mut words, mut body) = (first.split(' ').map(str::to_owned), String::new());
            let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
            (&mut reader).take(length).read_to_string(&mut body).ok()?;
            let request = Request {
                method: words.next()?,
                path: words.next()?,
                headers,
                body,
                at: Instant::now(),
            };

            self.requests.lock().unwrap().push(request.clone());
            self.busy[1].fetch_max(self.busy[0].fetch_add(1, SeqCst) + 1, SeqCst);
            let handler = self.handler.lock().unwrap().clone();
            let Reply { status, headers, body, rest } = handler(&request);
            self.busy[0].fetch_sub(1, SeqCst);
            let framing = if rest.is_some() {
                "Connection: close".into()
            } else {
                format!("Content-Length: {}", body.len())
            };
            let head = format!("HTTP/1.1 {status} X\r\n{headers}{framing}\r\n\r\n");
            stream.write_all(&[head.as_bytes(), &body].concat()).ok()?;
            if let Some(rest) = rest {
                rest(&mut stream);
                return None;
            }
        }
    }
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A sitemap's `<url>` for each of `urls`.
pub fn entries(urls: impl IntoIterator<Item = String>) -> String {
    urls.into_iter().map(|url| format!("<url><loc>{url}</loc></url>\n")).collect()
}

pub fn sitemap(urls: impl IntoIterator<Item = String>) -> String {
    format!(
        "<urlset xmlns='http://www.sitemaps.org/schemas/sitemap/0.9'>{}</urlset>",
        entries(urls)
    )
}

pub fn sitemap_index(urls: impl IntoIterator<Item = String>) -> String {
    format!("<sitemapindex>{}</sitemapindex>", entries(urls).replace("url>", "sitemap>"))
}
