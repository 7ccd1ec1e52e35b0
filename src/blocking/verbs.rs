//! The verbs that every blocking recipe has, written once.

/// For a type with `take(&self, Wait) -> Result<$guard, Error>`, around an async recipe in field 0.
macro_rules! verbs {
    ($recipe:ty, $guard:ty) => {
        impl $recipe {
            /// Parks this thread until it has the lock, through outages and session expiry.
            ///
            /// # Errors
            ///
            /// As the async lock inside: see [`Mutex::lock`](crate::Mutex::lock) for ZooKeeper, and
            /// [`store::Mutex::lock`](crate::store::Mutex::lock) for the other stores. Re-entering a hold that has ended
            /// fails with [`Error::Lost`].
            pub fn lock(&self) -> Result<$guard, Error> {
                self.take(Wait::Forever)
            }

            /// Takes the lock if it is free. It never waits for a holder.
            ///
            /// # Errors
            ///
            /// As the async [`Mutex::try_lock`](crate::Mutex::try_lock).
            pub fn try_lock(&self) -> Result<$guard, Error> {
                self.take(Wait::Never)
            }

            /// Waits for the lock for at most `timeout`. Zero means [`try_lock`](Self::try_lock).
            ///
            /// # Errors
            ///
            /// As the async [`Mutex::lock_timeout`](crate::Mutex::lock_timeout).
            pub fn lock_timeout(&self, timeout: Duration) -> Result<$guard, Error> {
                self.take(timeout.into())
            }

            /// Runs `body` under the lock. Nothing can stop a thread, so a long body should call
            /// [`Hold::check`] as it goes.
            ///
            /// # Errors
            ///
            /// [`Error::Lost`] if the hold ended before the body did, and those of
            /// [`lock`](Self::lock). The body does not start on a hold that has ended.
            pub fn with_lock<T>(&self, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
                let guard = self.lock()?;
                let outcome = self.0.scope(guard.inner()).run_blocking(&guard, body);
                guard.finish(outcome)
            }

            /// As [`with_lock`](Self::with_lock). `timeout` limits the wait, not the body.
            ///
            /// # Errors
            ///
            /// Those of [`with_lock`](Self::with_lock) and [`lock_timeout`](Self::lock_timeout).
            pub fn with_lock_timeout<T>(&self, timeout: Duration, body: impl FnOnce(Hold) -> T) -> Result<T, Error> {
                let guard = self.lock_timeout(timeout)?;
                let outcome = self.0.scope(guard.inner()).run_blocking(&guard, body);
                guard.finish(outcome)
            }
        }
    };
}

pub(super) use verbs;
