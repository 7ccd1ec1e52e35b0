//! The verbs that every recipe has, written once.

/// For a type with `acquire(&self, Wait)` and `scope(&self, &Guard) -> Scope`.
macro_rules! verbs {
    ($recipe:ty) => {
        $crate::lock::verbs::verbs!($recipe, "[`Error::WrongRecipe`], [`Error::LimitExceeded`],");
    };
    ($recipe:ty, $own_errors:literal) => {
        impl $recipe {
            /// Waits for the lock for as long as it takes, through outages and session expiry.
            ///
            /// # Errors
            ///
            /// [`Error::Deadlock`] inside a `with_lock` on the same lock,
            #[doc = $own_errors]
            /// [`Error::PermissionDenied`], [`Error::AuthFailed`] or [`Error::Closed`].
            ///
            /// # Cancel safety
            ///
            /// Dropping the future gives up the place in the queue and leaves nothing behind.
            pub async fn lock(&self) -> Result<$crate::Guard, Error> {
                self.acquire($crate::lock::Wait::Forever).await
            }

            /// Takes the lock if it is free. It asks the server, but never waits for a holder.
            ///
            /// # Errors
            ///
            /// [`Error::Busy`] if the lock is taken, [`Error::Unreachable`] if no server answers
            /// within the connect timeout, and those of [`lock`](Self::lock).
            ///
            /// # Cancel safety
            ///
            /// As [`lock`](Self::lock).
            pub async fn try_lock(&self) -> Result<$crate::Guard, Error> {
                self.acquire($crate::lock::Wait::Never).await
            }

            /// Waits for the lock for at most `timeout`, whether or not a server is up. Zero means
            /// [`try_lock`](Self::try_lock).
            ///
            /// # Errors
            ///
            /// [`Error::Busy`] if the time ran out behind a holder, [`Error::Unreachable`] if it ran
            /// out while waiting for a server, and those of [`lock`](Self::lock).
            ///
            /// # Cancel safety
            ///
            /// As [`lock`](Self::lock).
            pub async fn lock_timeout(&self, timeout: std::time::Duration) -> Result<$crate::Guard, Error> {
                self.acquire(timeout.into()).await
            }

            /// Runs `body` under the lock, and drops it at its next await if the lock is lost.
            ///
            /// The hold is checked once more after the body. A release that is slow or fails does
            /// not discard the output: after a second it goes on in the background.
            ///
            /// # Errors
            ///
            /// [`Error::Lost`] if the hold ended before the body did, and those of
            /// [`lock`](Self::lock).
            ///
            /// # Cancel safety
            ///
            /// Dropping the future drops the body, then releases the lock. Work that the body has spawned is
            /// not dropped with it. So give such work the guard, and the lock stays taken until it has ended:
            ///
            /// ```
            /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
            /// # let (mutex, work) = (zklock::store::Store::local()?.mutex("/a")?, |_| ());
            /// let guard = mutex.lock().await?;
            /// let job = tokio::task::spawn_blocking(move || (work(guard.token()), guard));
            /// let (output, guard) = job.await?;
            /// guard.unlock().await?;
            /// # Ok(()) }
            /// ```
            ///
            /// For async work that has to outlast its caller, spawn the whole `with_lock` call.
            pub async fn with_lock<F: Future>(&self, body: impl FnOnce($crate::Hold) -> F) -> Result<F::Output, Error> {
                let guard = self.lock().await?;
                self.scope(&guard).run(guard, body).await
            }

            /// As [`with_lock`](Self::with_lock). `timeout` limits the wait, not the body.
            ///
            /// # Errors
            ///
            /// Those of [`with_lock`](Self::with_lock) and [`lock_timeout`](Self::lock_timeout).
            pub async fn with_lock_timeout<F: Future>(
                &self,
                timeout: std::time::Duration,
                body: impl FnOnce($crate::Hold) -> F,
            ) -> Result<F::Output, Error> {
                let guard = self.lock_timeout(timeout).await?;
                self.scope(&guard).run(guard, body).await
            }
        }
    };
}

/// For a type with `id()`, `access()`, `scope(&self, &Guard)` and `acquire(&self, Wait, Option<&Owner>,
/// Option<Guard>)`. That gets no owner from `with_lock`. Its last argument is the owner's write guard, if any.
macro_rules! reentrant_verbs {
    ($recipe:ty) => {
        impl $recipe {
            /// Re-enters, with no I/O, if `owner` holds the lock. Otherwise waits for it for as long
            /// as it takes. The lock is released with the owner's last guard.
            ///
            /// # Errors
            ///
            /// [`Error::Lost`] if the owner still has a guard of a hold that has ended,
            /// [`Error::Deadlock`] if it would wait for itself, [`Error::WrongRecipe`] if it holds the path
            /// through another kind of lock, and those of
            /// [`Mutex::lock`](crate::Mutex::lock).
            ///
            /// # Cancel safety
            ///
            /// Dropping the future gives up the place in the queue and leaves nothing behind.
            pub async fn lock(&self, owner: &Owner) -> Result<Guard, Error> {
                self.enter(owner, Wait::Forever).await
            }

            /// As [`lock`](Self::lock), but never waits for a holder.
            ///
            /// # Errors
            ///
            /// Those of [`lock`](Self::lock) and [`Mutex::try_lock`](crate::Mutex::try_lock).
            pub async fn try_lock(&self, owner: &Owner) -> Result<Guard, Error> {
                self.enter(owner, Wait::Never).await
            }

            /// As [`lock`](Self::lock), for at most `timeout`. Zero means [`try_lock`](Self::try_lock).
            ///
            /// # Errors
            ///
            /// Those of [`lock`](Self::lock) and [`Mutex::lock_timeout`](crate::Mutex::lock_timeout).
            pub async fn lock_timeout(&self, owner: &Owner, timeout: std::time::Duration) -> Result<Guard, Error> {
                self.enter(owner, timeout.into()).await
            }

            /// As [`Mutex::with_lock`](crate::Mutex::with_lock), but re-enters inside another
            /// `with_lock` on the same lock. A spawned task is not inside; a `join!` branch is.
            ///
            /// It knows nothing of [`Owner`]s: called under a guard from [`lock`](Self::lock), it waits
            /// for ever. Use [`with_lock_as`](Self::with_lock_as) there.
            ///
            /// # Errors
            ///
            /// [`Error::Lost`] if the hold ended before the body did, and those of
            /// [`lock`](Self::lock).
            ///
            /// # Cancel safety
            ///
            /// Dropping the future drops the body, then releases its share of the lock.
            pub async fn with_lock<F: Future>(&self, body: impl FnOnce($crate::Hold) -> F) -> Result<F::Output, Error> {
                self.run(Wait::Forever, body).await
            }

            /// As [`with_lock`](Self::with_lock). `timeout` limits the wait, not the body.
            ///
            /// # Errors
            ///
            /// Those of [`with_lock`](Self::with_lock) and [`lock_timeout`](Self::lock_timeout).
            pub async fn with_lock_timeout<F: Future>(
                &self,
                timeout: std::time::Duration,
                body: impl FnOnce($crate::Hold) -> F,
            ) -> Result<F::Output, Error> {
                self.run(timeout.into(), body).await
            }

            /// Joins the two forms of re-entry. It enters as [`lock`](Self::lock) does for `owner`, and runs `body` as
            /// [`with_lock`](Self::with_lock) does. Inside the body, both `with_lock` and `lock(owner)` re-enter this
            /// lock. Any other lock that `owner` holds needs a call of its own.
            ///
            /// # Errors
            ///
            /// As [`with_lock`](Self::with_lock).
            ///
            /// # Cancel safety
            ///
            /// As [`with_lock`](Self::with_lock).
            pub async fn with_lock_as<F: Future>(
                &self,
                owner: &Owner,
                body: impl FnOnce($crate::Hold) -> F,
            ) -> Result<F::Output, Error> {
                let guard = self.lock(owner).await?;
                self.scope(&guard).run(guard, body).await
            }

            /// How many guards `owner` has of this lock, valid or not.
            pub fn hold_count(&self, owner: &Owner) -> usize {
                owner.count(self.id(), self.access())
            }

            pub(crate) async fn enter(&self, owner: &Owner, wait: Wait) -> Result<Guard, Error> {
                let acquire = |wait, writer| Box::pin(self.acquire(wait, Some(owner), writer));
                owner.enter(self.id(), self.access(), wait, acquire).await
            }

            async fn run<F: Future>(
                &self,
                wait: Wait,
                body: impl FnOnce($crate::Hold) -> F,
            ) -> Result<F::Output, Error> {
                let (scope, guard) = match $crate::lock::reentry::reenter_enclosing(self.id(), self.access())? {
                    Some(entered) => entered,
                    None => {
                        let guard = Box::pin(self.acquire(wait, None, None)).await?;
                        (self.scope(&guard), guard)
                    }
                };
                scope.run(guard, body).await
            }
        }
    };
}

/// Makes a plain exclusive lock of a type with the field `id` and `acquire(&self, Wait)`.
macro_rules! exclusive {
    ($recipe:ty) => {
        impl $recipe {
            pub(crate) fn scope(&self, guard: &Guard) -> $crate::lock::reentry::Scope {
                $crate::lock::reentry::Scope::new(&self.id, $crate::lock::reentry::Access::MUTEX, guard)
            }
        }

        #[async_trait::async_trait]
        impl $crate::lock::DistributedLock for $recipe {
            fn id(&self) -> &LockId {
                &self.id
            }

            async fn lock(&self) -> Result<Guard, Error> {
                self.acquire(Wait::Forever).await
            }

            async fn lock_timeout(&self, timeout: std::time::Duration) -> Result<Guard, Error> {
                self.acquire(timeout.into()).await
            }
        }
    };
}

pub(crate) use exclusive;
pub(crate) use reentrant_verbs;
pub(crate) use verbs;
