//! A person at an interactive shell, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::Arc;

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use zklock::Locker;

use crate::harness::{Site, ZKLOCK};
use crate::support::{DEADLINE, lock};

const PROMPT: &str = "ready> ";
/// Its output differs from its text, which the terminal echoes.
const ASK: &str = r#"sh -c 'echo name$((1+1)); read name </dev/tty; echo "hello $name"'"#;

struct Shell {
    bash: Child,
    keys: File,
    screen: Arc<Mutex<String>>,
}

impl Shell {
    async fn open(site: &Site) -> Self {
        let pty = openpty(None, None).unwrap();
        // Unlike the originals, the copies are closed on exec.
        let (keys, tty) = (File::from(pty.master.try_clone().unwrap()), pty.slave.try_clone().unwrap());
        drop(pty);
        let mut bash = site.program("setsid");
        bash.args(["--ctty", "env", "--default-signal", "bash", "--norc", "--noediting", "+o", "history", "-i"]);
        bash.envs([("TERM", "xterm"), ("PS1", PROMPT), ("Z", ZKLOCK)]);
        let bash = bash.stdin(tty.try_clone().unwrap()).stdout(tty.try_clone().unwrap()).stderr(tty).spawn().unwrap();
        let (mut output, screen) = (keys.try_clone().unwrap(), Arc::<Mutex<String>>::default());
        let shown = screen.clone();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shown.lock().push_str(&String::from_utf8_lossy(&bytes[..count]));
            }
        });
        let shell = Self { bash, keys, screen };
        shell.sees(PROMPT).await;
        shell
    }

    fn types(&self, keys: &str) {
        (&self.keys).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and takes everything up to its end off the screen.
    async fn sees(&self, text: &str) -> String {
        let start = std::time::Instant::now();
        loop {
            let screen = self.screen.lock().clone();
            if let Some(at) = screen.find(text) {
                return self.screen.lock().drain(..at + text.len()).collect();
            }
            assert!(start.elapsed() < DEADLINE, "no {text:?} in {screen:?}");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    /// Waits for the prompt, checks the exit code, and returns what came before the prompt.
    async fn ends_with(&self, code: i32) -> String {
        let before = self.sees(PROMPT).await;
        self.types("echo code=$?.\n");
        let answer = self.sees(PROMPT).await;
        assert!(answer.contains(&format!("code={code}.")), "{before:?} {answer:?}");
        before
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.bash.id() as i32), Signal::SIGHUP);
        let _ = self.bash.wait();
    }
}

#[tokio::test]
async fn an_interactive_command_reads_the_terminal_even_in_a_pipeline() {
    let site = Site::new().await;
    let shell = Shell::open(&site).await;
    for tail in ["", " | cat", " </dev/null"] {
        shell.types(&format!("$Z run /a -- {ASK}{tail}\n"));
        shell.sees("name2").await;
        shell.types("ann\n");
        shell.sees("hello ann").await;
        shell.ends_with(0).await;
    }
}

#[tokio::test]
async fn a_script_gets_the_terminal_back_even_if_the_command_cannot_start() {
    let site = Site::new().await;
    let shell = Shell::open(&site).await;
    site.write("script", "$Z run /a -- true; $Z run /a -- nothing; echo over; read name; echo hello $name");
    shell.types("sh script\n");
    shell.sees("over").await;
    shell.types("ann\n");
    shell.sees("hello ann").await;
}

#[tokio::test]
async fn ctrl_c_ends_the_command_and_the_script_around_it() {
    let site = Site::new().await;
    let shell = Shell::open(&site).await;
    site.write("script", &format!("$Z run /a -- {ASK}; touch went-on"));
    shell.types("bash script\n");
    shell.sees("name2").await;
    shell.types("\x03");
    shell.ends_with(130).await;
    assert!(!site.has("went-on") && site.queue("/a").await.is_empty());
}

#[tokio::test]
async fn ctrl_z_keeps_the_lock_past_the_session_timeout_and_fg_resumes() {
    let site = Site::new().await;
    let shell = Shell::open(&site).await;
    shell.types(&format!("$Z --session-timeout 6s run /a -- {ASK}\n"));
    shell.sees("name2").await;
    shell.types("\x1a");
    assert!(shell.ends_with(148).await.contains("the lock stays held"));
    tokio::time::sleep(std::time::Duration::from_secs(7)).await;
    assert_eq!(site.queue("/a").await.len(), 1);
    shell.types("fg\nann\n");
    shell.sees("hello ann").await;
    shell.ends_with(0).await;
}

#[tokio::test]
async fn ctrl_z_in_a_pipeline_suspends_the_command_too() {
    let site = Site::new().await;
    let shell = Shell::open(&site).await;
    shell.types("$Z run /a -- sh -c 'echo $$ >started; exec sleep 100' | cat\n");
    let stat = format!("/proc/{}/stat", site.line("started").await);
    shell.types("\x1a");
    shell.ends_with(148).await;
    assert!(std::fs::read_to_string(stat).unwrap().contains(") T "));
    shell.types("kill %1\n");
    site.queue_of("/a", 0).await;
}

#[tokio::test]
async fn a_waiter_sees_its_place_and_leaves_the_queue_while_suspended() {
    let site = Site::new().await;
    let locker = site.locker_with(Locker::builder().identity("ann\x1b[2J")).await;
    let (_guard, ahead) = (lock(&locker, "/a").await, site.waiter(&locker, "/a").await);
    let shell = Shell::open(&site).await;
    shell.types("$Z run /a -- touch ran\n");
    assert!(!shell.sees(r"s for /a, place 2 of 2, held by ann\u{1b}[2J").await.contains("\x1b[2J"));
    ahead.abort();
    shell.sees("place 1 of 1").await;

    shell.types("\x1a");
    shell.ends_with(148).await;
    assert_eq!(site.queue("/a").await.len(), 1);
    shell.types("fg\n");
    shell.sees("place 1 of 1").await;
    shell.types("\x03");
    shell.ends_with(130).await;
    assert!(!site.has("ran") && site.queue("/a").await.len() == 1);
}

#[tokio::test]
async fn break_asks_first_and_spares_a_holder_that_it_did_not_show() {
    let site = Site::new().await;
    let locker = site.locker().await;
    let first = lock(&locker, "/a").await;
    let shell = Shell::open(&site).await;
    let ask = async || {
        shell.types("$Z break /a\n");
        shell.sees("[y/N]").await
    };
    assert!(ask().await.contains("1 holding"));
    shell.types("\n");
    shell.ends_with(1).await;

    ask().await;
    first.unlock().await.unwrap();
    let second = lock(&locker, "/a").await;
    shell.types("y\n");
    assert!(shell.ends_with(0).await.contains("had let go already"));
    assert_eq!(site.queue("/a").await, [second.node_path()]);

    ask().await;
    shell.types("YES\n");
    shell.ends_with(0).await;
    assert!(site.queue("/a").await.is_empty());
}

#[tokio::test]
async fn prune_shows_its_progress_and_asks() {
    let site = Site::new().await;
    site.used_locker_nodes(12).await;
    let shell = Shell::open(&site).await;
    for (answer, said, code, left) in [("n", "nothing was deleted", 1, 12), ("y", "zklock: deleted 12 of 12\x1b", 0, 0)]
    {
        shell.types("$Z prune --unmarked /locks\n");
        let asked = shell.sees("Delete 12 nodes? [y/N]").await;
        assert!(["looked at 13 nodes", "emptied", "/locks/k0"].iter().all(|text| asked.contains(text)), "{asked:?}");
        shell.types(&format!("{answer}\n"));
        shell.sees(said).await;
        shell.ends_with(code).await;
        assert_eq!(site.queue("/locks").await.len(), left);
    }
}

#[tokio::test]
async fn help_wraps_to_the_terminals_width() {
    let shell = Shell::open(&Site::new().await).await;
    for command in ["", "run", "prune"] {
        shell.types(&format!("stty cols 60 rows 24; $Z {command} --help\n"));
        let help = shell.ends_with(0).await;
        assert!(help.contains("Usage:") && help.lines().all(|line| line.trim_end().chars().count() <= 60), "{help}");
    }
}
