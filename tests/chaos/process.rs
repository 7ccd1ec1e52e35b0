//! How a client process of any campaign starts, reports and ends.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::history::Report;

static STOP: AtomicBool = AtomicBool::new(false);

/// Runs `work` as this process's job. A line of input ends the tasks, and end of input the process.
pub(crate) fn serve(work: impl Future<Output = ()>) {
    // A stopped process would not notice the end of its input.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).unwrap();
    std::panic::set_hook(Box::new(|panic| report(Report::Panic(panic.to_string()))));
    std::thread::spawn(|| {
        std::io::stdin().lines().for_each(|_| STOP.store(true, Relaxed));
        std::process::exit(0);
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work);
}

pub(crate) fn running() -> bool {
    !STOP.load(Relaxed)
}

pub(crate) fn report(report: Report) {
    eprintln!("{}", serde_json::to_string(&report).unwrap());
}

/// Call it while the session or store is open, so that whatever it leaks stays in sight.
pub(crate) async fn idle() {
    report(Report::Idle);
    std::future::pending().await
}
