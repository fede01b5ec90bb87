//! Server processes that end with the tests, however the tests end.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

/// `nobody`. PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// Starts the server, prints its process id, and waits for standard input to close, which the
/// kernel sees to even if the tests are killed. Then it stops the server and removes its folder.
const KEEPER: &str = r#"
    signal=$1 folder=$2; shift 2
    "$@" >>"$folder/log" 2>&1 </dev/null &
    echo $!
    read -r _
    kill -CONT $! 2>/dev/null; kill -"$signal" $! 2>/dev/null; wait
    cd / && rm -rf "$folder"
"#;

pub struct Server {
    keeper: Child,
    pub pid: u32,
    pub folder: PathBuf,
}

impl Server {
    /// Runs `command` in `folder`, until `signal` is sent to it.
    pub fn start(folder: PathBuf, signal: &str, command: &Command) -> Self {
        let mut keeper = Command::new("sh");
        keeper
            .args(["-c", KEEPER, "keeper", signal])
            .arg(&folder)
            .arg(command.get_program())
            .args(command.get_args());
        let keeper = as_owner(&mut keeper, &folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut keeper = keeper.stderr(Stdio::null()).spawn().unwrap();
        let mut pid = String::new();
        BufReader::new(keeper.stdout.take().unwrap()).read_line(&mut pid).unwrap();
        Self { keeper, pid: pid.trim().parse().unwrap(), folder }
    }

    /// Waits until `answers`, and shows the server's log if it ends first.
    pub fn wait_until(&self, mut answers: impl FnMut() -> bool) {
        super::wait_for("a server to start", || {
            let log = || std::fs::read_to_string(self.folder.join("log")).unwrap();
            assert!(!has_ended(self.pid), "a server ended:\n{}", log());
            answers()
        });
    }

    pub fn stop(&mut self) {
        drop(self.keeper.stdin.take());
        self.keeper.wait().unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A new folder, which the server that is started in it removes.
pub fn folder() -> PathBuf {
    tempfile::Builder::new().prefix("preheat-test-").tempdir().unwrap().keep()
}

/// Hands `path` to `nobody`, if it is root's.
pub fn unprivileged(path: PathBuf) -> PathBuf {
    if path.metadata().unwrap().uid() == 0 {
        std::os::unix::fs::chown(&path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let mode = if path.is_dir() { 0o700 } else { 0o600 };
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(mode)).unwrap();
    path
}

/// Has `command` run in `folder`, as its owner.
pub fn as_owner<'a>(command: &'a mut Command, folder: &Path) -> &'a mut Command {
    if folder.metadata().unwrap().uid() == NOBODY {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder)
}

/// A free loopback port that this process has not handed out before. It lies below the ports that
/// the system gives to clients, so that none of those takes it meanwhile.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut given = GIVEN.lock().unwrap();
    // A Cluster node also listens 10,000 above its port.
    let is_free = |port: &u16| {
        [0, 10_000].iter().all(|above| TcpListener::bind(("127.0.0.1", port + above)).is_ok())
    };
    let port = std::iter::repeat_with(|| fastrand::u16(12_000..22_000))
        .find(|port| !given.contains(port) && is_free(port));
    given.extend(port);
    port.unwrap()
}

/// The first of `names` on the PATH, or where Debian and Homebrew put servers.
pub fn program(names: &[&str]) -> PathBuf {
    let mut folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect();
    folders.push("/usr/sbin".into());
    for parent in ["/usr/lib/postgresql", "/opt/homebrew/opt", "/usr/local/opt"] {
        folders.extend(
            std::fs::read_dir(parent)
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().path().join("bin")),
        );
    }
    let found = names
        .iter()
        .flat_map(|name| folders.iter().map(move |folder| folder.join(name)))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{} is not installed; scripts/test installs it", names[0]))
}

/// What `command` prints. It must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

pub fn signal(pid: u32, name: &str) {
    output(Command::new("sh").args(["-c", r#"kill -"$0" "$1""#, name, &pid.to_string()]));
}

pub fn has_ended(pid: u32) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap();
    // While it has several threads, some of them still hold its files.
    !state.status.success() || state.stdout.starts_with(b"Z") && !state.stdout.contains(&b'l')
}

/// Python or Node, with the libraries that `scripts/test` installs.
pub fn client(name: &str) -> Command {
    let (mut command, clients) =
        (Command::new(name), concat!(env!("CARGO_MANIFEST_DIR"), "/target/clients"));
    command.env("PYTHONPATH", clients).env("NODE_PATH", format!("{clients}/node_modules"));
    command
}
