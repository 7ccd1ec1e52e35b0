//! `sim::explore`, as a user has it.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use zklock::sim::{Cut, ZooKeeper, explore};
use zklock::{Error, Hold, Locker, blocking};

const MINUTE: Duration = Duration::from_secs(60);

async fn connect(zk: &ZooKeeper) -> Locker {
    Locker::connect(&zk.connect_string()).await.unwrap()
}

fn report_of(failing: impl FnOnce()) -> String {
    let panic = catch_unwind(AssertUnwindSafe(failing)).expect_err("it passed");
    panic.downcast::<String>().map_or_else(|panic| panic.downcast_ref::<&str>().unwrap().to_string(), |text| *text)
}

/// The output of the calling test in a process of its own.
fn rerun_with_seed(seed: &str) -> String {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env("ZKLOCK_SIM_SEED", seed);
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

/// Three lockers hold one mutex in turn, each for ten seconds, until `span` is over. Returns how many holds were lost.
async fn take_turns(zk: &ZooKeeper, span: Duration) -> usize {
    let (end, last, losses) = (Instant::now() + span, RefCell::new(None::<Hold>), Cell::new(0));
    let work = async |_| {
        let mutex = Locker::builder().connect_lazy(&zk.connect_string()).unwrap().mutex("/a").unwrap();
        while Instant::now() < end {
            let guard = mutex.lock().await.unwrap();
            let before = last.replace(Some((*guard).clone()));
            assert!(before.is_none_or(|before| before.check().is_err() && before.token() < guard.token()));
            sleep(MINUTE / 6).await;
            losses.set(losses.get() + usize::from(guard.check().is_err()));
        }
    };
    join_all((0..3).map(work)).await;
    losses.get()
}

#[test]
fn holds_are_lost_only_between_the_start_and_the_stop_of_the_faults() {
    let losses = Cell::new(0);
    explore(8, async |zk| {
        assert_eq!(take_turns(&zk, MINUTE).await, 0);
        zk.start_faults();
        losses.set(take_turns(&zk, MINUTE * 5).await + losses.get());
        zk.stop_faults();
        assert_eq!(take_turns(&zk, MINUTE).await, 0);
        sleep(MINUTE).await;
        assert_eq!(zk.counts().unwrap().ephemerals, 0);
    });
    assert!(losses.get() > 0);
}

#[test]
#[ignore = "a measurement"]
fn an_hour_of_three_lockers() {
    for faults in [false, true] {
        let start = std::time::Instant::now();
        explore(5, async |zk| {
            if faults {
                zk.start_faults();
            }
            take_turns(&zk, MINUTE * 60).await;
        });
        println!("an hour with faults set to {faults} takes {:.2?}", start.elapsed() / 5);
    }
    let start = std::time::Instant::now();
    let _servers = [(); 100].map(|()| ZooKeeper::start());
    println!("a start takes {:.2?}", start.elapsed() / 100);
}

/// It fails in the first run in which a hold is lost, with the text of an error.
fn assume_that_locks_last() {
    explore(100, async |zk| {
        let mutex = Locker::builder().identity("ann").connect(&zk.connect_string()).await.unwrap().mutex("/a").unwrap();
        let guard = mutex.lock().await.unwrap();
        zk.start_faults();
        sleep(MINUTE).await;
        assert!(guard.check().is_ok(), "lost on {}", zk.connect_string());
    });
}

#[test]
fn a_failure_names_its_seed_and_what_led_to_it_and_that_seed_alone_repeats_it() {
    let report = report_of(assume_that_locks_last);
    if std::env::var_os("ZKLOCK_SIM_SEED").is_some() {
        return println!("{report}");
    }
    for words in ["lost on", "fault for", "locker 1 (ann) got \"/a\", with token", "locker 1 (ann) lost \"/a\""] {
        assert!(report.contains(words), "{report}");
    }
    let (_, seed) = report.split_once("ZKLOCK_SIM_SEED=").unwrap();
    assert!(report.starts_with(&format!("seed {seed} failed")), "{report}");
    assert!(rerun_with_seed(&format!(" {seed}\n")).contains(&report));
    assert!(rerun_with_seed("seven").contains("must be a whole number"));
}

#[test]
fn a_panic_that_nobody_joins_and_a_test_that_never_ends_both_fail() {
    let report = report_of(|| {
        explore(1, async |_| {
            tokio::spawn(async { panic!("in the background") });
            sleep(MINUTE).await;
        })
    });
    assert!(report.contains("seed 0 failed") && report.contains("in the background"), "{report}");

    let report = report_of(|| explore(1, async |zk| (zk.kill().unwrap(), std::future::pending().await).1));
    assert!(report.contains("not ended after 24 virtual hours"), "{report}");
}

#[test]
fn a_run_in_which_time_stands_still_fails() {
    let spinning = || {
        explore(1, async |zk| {
            let mutex = connect(&zk).await.mutex("/a").unwrap().cached(MINUTE);
            loop {
                mutex.with_lock(async |_| std::thread::sleep(Duration::from_millis(5))).await.unwrap();
            }
        })
    };
    let blocked = || {
        explore(1, async |zk| {
            let (mutex, runtime) = (connect(&zk).await.mutex("/a").unwrap(), tokio::runtime::Handle::current());
            tokio::task::spawn_blocking(move || drop(runtime.block_on(mutex.lock()))).await.unwrap();
        })
    };
    for thread in [spinning, blocked].map(|run: fn()| std::thread::spawn(move || report_of(run))) {
        let report = thread.join().unwrap();
        assert!(report.starts_with("seed 0 failed: virtual time stood still"), "{report}");
    }
}

#[test]
fn no_panic_hook_of_the_program_hides_the_panic_of_a_task() {
    // The hook is the whole process's.
    if std::env::var_os("ZKLOCK_SIM_SEED").is_none() {
        let output = rerun_with_seed("0");
        return assert!(output.contains("1 passed"), "{output}");
    }
    let silence = || std::panic::set_hook(Box::new(|_| {}));
    let report_after = |prepare: &dyn Fn()| {
        report_of(|| {
            explore(1, async |_| {
                prepare();
                tokio::spawn(async { panic!("in the background") });
                sleep(MINUTE).await;
            })
        })
    };
    let once = std::sync::Once::new();
    assert!(report_after(&|| once.call_once(silence)).contains("in the background"));
    assert!(report_after(&silence).contains("replaced the panic hook"));
    assert!(report_after(&|| {}).contains("in the background"));
    let _kept_aside = std::panic::take_hook();
    assert!(report_after(&|| {}).contains("in the background"));
}

#[test]
fn a_use_that_could_test_nothing_or_would_hang_is_refused() {
    assert!(report_of(|| explore(0, async |_| {})).contains("at least one seed"));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(report_of(|| runtime.block_on(async { explore(1, async |_| {}) })).contains("plain #[test]"));

    let kept = RefCell::new(None);
    explore(1, async |zk| {
        let (servers, locker) = (zk.connect_string(), connect(&zk).await);
        let blocked = blocking::Locker::connect(&servers).unwrap_err().to_string();
        assert!(blocked.contains("blocking call"), "{blocked}");
        let elsewhere = std::thread::spawn(move || Locker::builder().connect_lazy(&servers)).join().unwrap();
        assert!(elsewhere.unwrap_err().to_string().contains("only the thread"));
        let guard = locker.mutex("/a").unwrap().lock().await.unwrap();
        kept.replace(Some((zk, locker, guard)));
    });
    let (zk, locker, guard) = kept.take().unwrap();
    assert!(guard.check().is_err() && zk.restart().is_err());
    let late = runtime.block_on(locker.mutex("/b").unwrap().lock()).unwrap_err().to_string();
    assert!(late.contains("has ended"), "{late}");
}

#[test]
fn a_hold_on_the_real_clock_neither_ages_with_virtual_time_nor_stands_still_in_it() {
    let real = ZooKeeper::start();
    let link = real.proxy();
    let connect =
        |timeout, servers: String| Locker::builder().session_timeout(timeout).connect_blocking(&servers).unwrap();
    let (steady, brief) = (connect(MINUTE * 5, real.connect_string()), connect(MINUTE / 30, link.connect_string()));
    let (kept, cut_off) = (steady.mutex("/a").unwrap().lock().unwrap(), brief.mutex("/b").unwrap().lock().unwrap());
    link.cut(Cut::Silence);
    explore(1, async |_| {
        std::thread::sleep(MINUTE / 60);
        assert!(cut_off.check().is_err());
        sleep(MINUTE * 10).await;
        kept.check().unwrap();
    });
}

#[test]
fn a_timeout_and_a_cut_take_virtual_time() {
    explore(5, async |zk| {
        let link = zk.proxy();
        let (first, second) = (Locker::connect(&link.connect_string()).await.unwrap(), connect(&zk).await);
        let (old, mutex) = (first.mutex("/a").unwrap().lock().await.unwrap(), second.mutex("/a").unwrap());
        let start = Instant::now();
        assert!(matches!(mutex.lock_timeout(MINUTE).await, Err(Error::Busy { .. })));
        assert_eq!(start.elapsed().as_secs(), 60);

        link.cut(Cut::Silence);
        let (start, session) = (Instant::now(), first.session_timeout().unwrap());
        old.lost().await;
        assert!(start.elapsed() <= session / 2);
        let _new = mutex.lock().await.unwrap();
        assert!((session * 3 / 4..session * 5 / 4).contains(&start.elapsed()));
    });
}

#[test]
fn spawned_brokers_a_controller_and_an_observer_agree_once_all_is_healed() {
    explore(10, async |zk| {
        let watcher = connect(&zk).await;
        let mut brokers = watcher.cluster("/").unwrap().observe_brokers();
        zk.start_faults();
        for id in 0..3 {
            let locker = Locker::builder().connect_lazy(&zk.connect_string()).unwrap();
            tokio::spawn(async move {
                let _presence = loop {
                    if let Ok(presence) = locker.presence(&format!("/brokers/ids/{id}"), "").await {
                        break presence;
                    }
                };
                let locker = &locker;
                let govern = |hold, epoch: i32| async move {
                    let write = || locker.transaction(&hold).create_or_set("/epoch", epoch.to_string()).commit();
                    while write().await.is_err() {
                        sleep(MINUTE / 60).await;
                    }
                    std::future::pending::<()>().await;
                };
                locker.controller(id).unwrap().lead(govern).await.unwrap();
            });
        }
        sleep(MINUTE * 2).await;
        zk.stop_faults();
        sleep(MINUTE).await;

        let mut seen = 0;
        while let Ok(update) = timeout(MINUTE / 60, brokers.next()).await {
            seen = update.unwrap().map_or(0, |brokers| brokers.len());
        }
        assert_eq!(seen, 3);
        assert_eq!(watcher.read("/epoch").await.unwrap().0, watcher.read("/controller_epoch").await.unwrap().0);
    });
}
