//! The background runtime, and the bridge to it from blocking code.

use std::sync::OnceLock;
use std::{io, thread};

use tokio::runtime::{Builder, Runtime};

use crate::error::{Error, Result};

pub(crate) fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let build = || Builder::new_multi_thread().worker_threads(1).thread_name("zk-test-kit").enable_all().build();
    RUNTIME
        .get_or_init(build)
        .as_ref()
        .map_err(|error| Error::io("start the kit's runtime")(io::Error::new(error.kind(), error.to_string())))
}

/// Runs `future` to its end on another thread, as the caller's may belong to a runtime.
pub(crate) fn block_on<T: Send>(future: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let runtime = runtime()?;
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, || runtime.block_on(future))
            .and_then(|thread| thread.join().map_err(|_| io::Error::other("it panicked")))
            .map_err(Error::io("run a thread"))?
    })
}

/// Runs blocking `work` on a thread of the kit's.
pub(crate) async fn in_background<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    runtime()?.spawn_blocking(work).await.map_err(|error| Error::io("run a thread")(error.into()))?
}
