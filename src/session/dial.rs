//! Trying one server after the other, until one takes the session.

use std::collections::BTreeSet;
use std::time::Duration;

use backon::ExponentialBackoff;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, stream};

use super::connection::{Address, Connection, Network, Rejection, SessionKey};
use super::rotation::Rotation;
use super::{Health, Servers};
use crate::error::Error;
use crate::time::{Moment, back_off, local_timeout};
use crate::user_code::log;

/// A handshake with a quick server takes less, also with TLS.
const QUICK_HANDSHAKE: Duration = Duration::from_millis(1250);
/// The round trips of TCP, TLS 1.2, ZooKeeper and SASL, and one to spare.
const HANDSHAKE_TRIPS: u32 = 7;

/// A connection, and when we began to ask for it.
pub(super) struct Handshake {
    pub(super) connection: Box<dyn Connection>,
    pub(super) sent: Moment,
}

/// A session that needs another connection.
pub(super) struct Resume {
    pub(super) session: SessionKey,
    /// How long answers have taken lately.
    pub(super) latency: Duration,
    /// If there is a lease to save, the network's round trip. Each server then first gets only the
    /// time that this calls for, since any of them may be dead.
    pub(super) hurry: Option<Duration>,
    /// No handshake starts after this, unless it is the first.
    pub(super) until: Moment,
}

/// A name and a port from the connect string.
type Host<'a> = (&'a str, u16);
type Lookup<'a> = LocalBoxFuture<'a, (Host<'a>, Option<Vec<Address>>)>;

pub(super) struct Dialer<'a> {
    network: &'a dyn Network,
    servers: &'a Servers,
    health: &'a Health,
    /// The session timeout that was last granted, or else asked for.
    timeout: Duration,
    rotation: Rotation,
    lookups: FuturesUnordered<Lookup<'a>>,
    looking_up: BTreeSet<Host<'a>>,
    /// Between rounds over the servers.
    pauses: ExponentialBackoff,
    /// Where the last connection went, and when it was made.
    last: Option<(Address, Moment)>,
}

impl<'a> Dialer<'a> {
    pub(super) fn new(network: &'a dyn Network, servers: &'a Servers, health: &'a Health, timeout: Duration) -> Self {
        let (rotation, lookups, looking_up, last) = Default::default();
        Self { network, servers, health, timeout, rotation, lookups, looking_up, pauses: pauses(timeout), last }
    }

    /// Opens a new session. Fails only if some server refuses, and no other will do.
    pub(super) async fn open(&mut self) -> Result<Handshake, Error> {
        loop {
            // An address that a name no longer has may by now belong to another ensemble.
            (self.rotation, self.lookups, self.looking_up) = Default::default();
            if let Some(handshake) = self.dial(None).await? {
                return Ok(handshake);
            }
        }
    }

    /// Attaches a session to a server. `None` if it has ended, or its time is up.
    pub(super) async fn attach(&mut self, resume: Resume) -> Option<Handshake> {
        self.dial(Some(resume)).await.ok().flatten()
    }

    /// Prefers the others, for a while, to the server of the last connection.
    pub(super) fn shun_last(&mut self) {
        if let Some((address, _)) = &self.last {
            self.rotation.shun(address, Moment::now() + self.timeout / 5);
        }
    }

    async fn dial(&mut self, resume: Option<Resume>) -> Result<Option<Handshake>, Error> {
        let session = resume.as_ref().map(|resume| &resume.session);
        let latency = resume.as_ref().map_or(Duration::ZERO, |resume| resume.latency);
        // How long one server is waited for, before the next is tried.
        let quick = QUICK_HANDSHAKE.min(self.timeout / 8);
        let mut patience = quick.max(latency * HANDSHAKE_TRIPS);
        let mut hurry = resume.as_ref().and_then(|resume| resume.hurry).map(|trip| quick.max(trip * HANDSHAKE_TRIPS));
        let mut attempts = FuturesUnordered::new();
        let (mut refusal, mut disowned, mut give_up_at) = (None::<Error>, false, None);
        // While connections end as soon as they are made, the pauses go on growing.
        let mut left_in_round = 0;
        if self.last.as_ref().is_none_or(|(_, at)| Moment::now().since(*at) > 4 * longest_pause(self.timeout)) {
            self.pauses = pauses(self.timeout);
            // A lookup that is left from the last time may be days old.
            (self.lookups, self.looking_up) = Default::default();
            left_in_round = self.start_round().await;
        }
        loop {
            self.finish_lookups(Moment::default()).await;
            let next = if left_in_round > 0 { self.rotation.next(Moment::now()) } else { None };
            let wait = if let Some(address) = next.clone() {
                if give_up_at.is_some_and(|until| Moment::now() > until) {
                    return Ok(None);
                }
                give_up_at = resume.as_ref().map(|resume| resume.until);
                // Of two handshakes for one session, the slower would take it from the other. Those
                // for a new session may overlap, so that a slow server gets all the time it needs.
                if session.is_some() {
                    attempts.clear();
                }
                let (sent, attempt) = (Moment::now(), self.network.connect(address.clone(), session.cloned()));
                attempts.push(attempt.map(move |outcome| (address, sent, outcome)));
                // If all the others were silent, the last is more likely slow than dead.
                hurry = hurry.filter(|_| left_in_round > 1);
                hurry.unwrap_or(patience)
            } else if let Some(error) = refusal.take_if(|_| session.is_none() && attempts.is_empty()) {
                return Err(error);
            } else {
                // A refusal that a whole round has not repeated is not the reason any more.
                self.health.set_refusal(if session.is_some() { refusal.take() } else { refusal.clone() });
                self.pauses.next().unwrap_or_default()
            };
            match local_timeout(wait, attempts.by_ref().chain(stream::pending()).next()).await.flatten() {
                // Our nodes are the old session's, and nothing renews that any more.
                Some((address, _, Ok(connection)))
                    if session.is_some_and(|ours| ours.id != connection.session().id) =>
                {
                    log!(warn, ?address, "the server gave us another session than ours, so ours counts as expired");
                    return Ok(None);
                }
                Some((address, sent, Ok(connection))) => {
                    self.connected(address, connection.session().timeout);
                    return Ok(Some(Handshake { connection, sent }));
                }
                // A leader that is cut off may never have heard of the session, so one more server is asked.
                _ if disowned && next.is_some() => return Ok(None),
                Some((.., Err(Rejection::SessionGone))) if self.rotation.len() < 2 => return Ok(None),
                Some((.., Err(Rejection::SessionGone))) => disowned = true,
                Some((.., Err(Rejection::Refused(error)))) => {
                    self.health.set_refusal(Some(error.clone()));
                    refusal = Some(error);
                }
                Some((address, _, Err(Rejection::Unavailable))) => log!(debug, ?address, "a server is unavailable"),
                None => {
                    if let Some(silent) = &next {
                        self.rotation.shun(silent, Moment::now() + patience.min(self.timeout / 5));
                        // Handshakes that overlap lose nothing by haste, so every server is first tried once.
                        if hurry.is_none() && (session.is_some() || left_in_round <= 2) {
                            patience = (patience * 3).min(self.timeout * 2);
                        }
                    }
                }
            }
            left_in_round = if next.is_some() { left_in_round - 1 } else { self.start_round().await };
        }
    }

    /// Looks the names up again, and returns the number of servers. If it knows of any, it waits only briefly.
    async fn start_round(&mut self) -> usize {
        let mut hosts = Vec::from_iter(self.servers.endpoints().filter(|host| self.looking_up.insert(*host)));
        fastrand::shuffle(&mut hosts);
        // An address that a name no longer has is often silent, and would cost far more than this.
        let wait = if hosts.is_empty() { Duration::ZERO } else { longest_pause(self.timeout) / 2 };
        for host in hosts {
            self.lookups.push(self.network.resolve(host.0, host.1).map(move |found| (host, found)).boxed_local());
        }
        self.finish_lookups(Moment::now() + wait).await;
        self.rotation.len()
    }

    /// Takes in the lookups that end before `until`, or before any server is known.
    async fn finish_lookups(&mut self, until: Moment) {
        loop {
            let lookup = match self.rotation.len() {
                0 => self.lookups.next().await,
                _ if until <= Moment::now() => self.lookups.next().now_or_never().flatten(),
                _ => local_timeout(until.since(Moment::now()), self.lookups.next()).await.flatten(),
            };
            let Some((host, found)) = lookup else { return };
            self.looking_up.remove(&host);
            match found {
                Some(found) => self.rotation.learn(host, found),
                None => log!(debug, host = host.0, "a name has no address"),
            }
        }
    }

    fn connected(&mut self, address: Address, granted: Duration) {
        log!(debug, ?address, "connected");
        self.rotation.shun(&address, Moment::default());
        (self.timeout, self.last) = (granted, Some((address, Moment::now())));
        self.health.set_refusal(None);
    }
}

/// Short enough that a holder finds a server that is back before its lease runs out.
pub(super) fn longest_pause(timeout: Duration) -> Duration {
    (timeout / 40).min(Duration::from_secs(1))
}

fn pauses(timeout: Duration) -> ExponentialBackoff {
    back_off(Duration::from_millis(50), longest_pause(timeout))
}
