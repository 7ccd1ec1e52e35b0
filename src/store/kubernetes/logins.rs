//! Keeps a store logged in. Each login is made on another thread, if possible while the last one still serves.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::cluster::{Cluster, Login};
use crate::error::Cause;
use crate::store::backend::Fault;
use crate::thread::unblock;
use crate::time::Moment;

pub(super) struct Logins {
    cluster: Arc<parking_lot::Mutex<Cluster>>,
    state: Mutex<LoginState>,
}

#[derive(Default)]
struct LoginState {
    current: Option<Rc<Login>>,
    /// A login that is being made. It outlasts a call, so that a slow plug-in gets to finish.
    next: Option<LocalBoxFuture<'static, io::Result<Result<Login, Fault>>>>,
}

impl Logins {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster: Arc::new(cluster.into()), state: Mutex::default() }
    }

    /// Waits for at most `limit`, and only if there is no valid login.
    pub(super) async fn get(&self, limit: Duration) -> Result<Rc<Login>, Fault> {
        let slow = |_| Fault::Unsent("the kubeconfig's files or credential plug-in have not answered yet".into());
        timeout(limit, self.advance()).await.map_err(slow)?
    }

    async fn advance(&self) -> Result<Rc<Login>, Fault> {
        let LoginState { current, next } = &mut *self.state.lock().await;
        let valid = current.clone().filter(|login| Moment::now() < login.expires.get());
        let start = || {
            let (cluster, from_scratch) = (self.cluster.clone(), valid.is_none());
            unblock(move || cluster.lock().login(from_scratch)).boxed_local()
        };
        let made = match &valid {
            None => next.get_or_insert_with(start).await,
            Some(login) if Moment::now() < login.due => return Ok(login.clone()),
            Some(login) => match next.get_or_insert_with(start).now_or_never() {
                Some(made) => made,
                None => return Ok(login.clone()),
            },
        };
        *next = None;
        match made.unwrap_or_else(|error| Err(Fault::Unsent(Cause::of(error)))) {
            Ok(login) => Ok(current.insert(Rc::new(login)).clone()),
            Err(fault) => valid.ok_or(fault),
        }
    }
}
