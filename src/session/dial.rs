//! Trying one server after the other, until one takes the session.
//!
//! It tries each address of each name in turn. The session is over once two servers have refused it, once a server
//! answers with another session, or `7T/5` after the last answer. If there is only one server, its refusal is enough.

use std::collections::BTreeSet;
use std::time::Duration;

use backon::ExponentialBackoff;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, stream};

use super::connection::{Address, Connection, Network, Rejection, SILENT, SessionKey};
use super::pace::{Hurry, Pace, Turn};
use super::roster::{Host, Trust};
use super::rotation::Rotation;
use super::{Health, Roster, unless};
use crate::error::{Cause, Error};
use crate::time::{Moment, back_off, local_sleep, local_timeout};
use crate::user_code::log;

const UNPROVED: &str =
    "no session of ours has attached there, so it gets no new one unless it is in the connect string";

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
    pub(super) hurry: Option<Hurry>,
    /// No handshake starts after this, unless it is the first.
    pub(super) until: Moment,
}

type Lookup<'a> = LocalBoxFuture<'a, (Host, Result<Vec<Address>, Cause>)>;

pub(super) struct Dialer<'a> {
    network: &'a dyn Network,
    servers: &'a Roster,
    health: &'a Health,
    /// The session timeout that was last granted, or else asked for.
    timeout: Duration,
    /// What the roster had for this round. The rotation has the addresses of no others.
    hosts: Vec<(Host, Trust)>,
    rotation: Rotation,
    lookups: FuturesUnordered<Lookup<'a>>,
    looking_up: BTreeSet<Host>,
    /// Between rounds over the servers.
    pauses: ExponentialBackoff,
    /// Where the last connection went, and when it was made.
    last: Option<(Address, Moment)>,
    /// How long its handshake took.
    last_handshake: Duration,
}

impl<'a> Dialer<'a> {
    pub(super) fn new(network: &'a dyn Network, servers: &'a Roster, health: &'a Health, timeout: Duration) -> Self {
        let (hosts, rotation, lookups, looking_up, last, last_handshake) = Default::default();
        let pauses = pauses(timeout);
        Self { network, servers, health, timeout, hosts, rotation, lookups, looking_up, pauses, last, last_handshake }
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
        let (servers, health, timeout, start) = (self.servers, self.health, self.timeout, Moment::now());
        let warn = async {
            local_sleep(timeout / 8).await;
            loop {
                let (waited, cause) = (Moment::now().since(start), health.attempts().map(|cause| cause.text));
                log!(warn, %servers, ?waited, cause = cause.unwrap_or_default(), "cannot connect to any server");
                local_sleep(timeout).await;
            }
        };
        let tries = async {
            // A list that keeps changing must not cut every handshake short. Each round takes in the latest anyway.
            let mut undisturbed = None;
            loop {
                let replaced = async {
                    OptionFuture::from(undisturbed.replace(timeout / 2).map(local_sleep)).await;
                    servers.replaced().await;
                };
                if let Some(outcome) = unless(replaced, self.try_each(resume.as_ref())).await {
                    return outcome;
                }
                // The new servers are tried at once, and what the old ones met is no longer the reason.
                self.last = None;
                health.forget_attempts();
            }
        };
        tokio::select! {
            biased;
            outcome = tries => outcome,
            never = warn => never,
        }
    }

    async fn try_each(&mut self, resume: Option<&Resume>) -> Result<Option<Handshake>, Error> {
        let session = resume.map(|resume| &resume.session);
        let mut pace = Pace::new(self.timeout, self.last_handshake, resume);
        let mut tries = 0;
        let mut attempts = FuturesUnordered::new();
        let (mut refusal, mut disowned, mut give_up_at) = (None::<Error>, false, None);
        // While connections end as soon as they are made, the pauses go on growing.
        let mut left_in_round = 0;
        if self.last.as_ref().is_none_or(|(_, at)| Moment::now().since(*at) > 4 * longest_pause(self.timeout)) {
            self.pauses = pauses(self.timeout);
            // A lookup that is left from the last time may be days old.
            (self.lookups, self.looking_up) = Default::default();
            left_in_round = self.start_round(session.is_none()).await;
        }
        loop {
            self.finish_lookups(Moment::default()).await;
            let next = if left_in_round > 0 { self.next_server(tries) } else { None };
            let wait = if let Some(address) = next.clone() {
                if give_up_at.is_some_and(|until| Moment::now() > until) {
                    mark!("a session is given up unheard");
                    return Ok(None);
                }
                give_up_at = resume.map(|resume| resume.until);
                // Of two handshakes for one session, the slower would take it from the other. Those
                // for a new session may overlap, so that a slow server gets all the time it needs.
                if session.is_some() {
                    attempts.clear();
                }
                self.health.note_start(address.to_string(), SILENT);
                let sent = Moment::now();
                let attempt =
                    match session.filter(|_| trust_in(&self.hosts, address.endpoint()) == Some(Trust::Unproved)) {
                        Some(session) => attach_to_unproved(self.network, address.clone(), session).boxed_local(),
                        None => self.network.connect(address.clone(), session.cloned()),
                    };
                let wait = pace.begin(self.turn(&address, left_in_round));
                attempts.push(attempt.map(move |outcome| (address, sent, outcome)));
                tries += 1;
                wait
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
                    mark!("an attach returns another session");
                    log!(warn, ?address, "the server gave us another session than ours, so ours counts as expired");
                    return Ok(None);
                }
                Some((address, sent, Ok(connection))) => {
                    self.servers.note_connection(address.endpoint(), session.is_none());
                    self.connected(address, connection.session().timeout, sent);
                    return Ok(Some(Handshake { connection, sent }));
                }
                // A leader that is cut off may never have heard of the session, so one more server is asked.
                _ if disowned && next.is_some() => return Ok(None),
                Some((.., Err(Rejection::SessionGone))) if self.rotation.len() < 2 => return Ok(None),
                Some((.., Err(Rejection::SessionGone))) => disowned = true,
                Some((address, _, Err(Rejection::Refused(error)))) => {
                    self.health.note_end(&address.to_string(), Some(Cause::of(error.clone())));
                    self.health.set_refusal(Some(error.clone()));
                    refusal = Some(error);
                }
                Some((address, _, Err(Rejection::Unavailable(cause)))) => {
                    log!(debug, %address, cause = cause.text, "a server is unavailable");
                    self.health.note_end(&address.to_string(), Some(cause));
                    pace.note_unavailable(self.rotation.len());
                }
                None => {
                    if let Some(silent) = &next {
                        self.rotation.shun(silent, Moment::now() + pace.note_silence(self.turn(silent, left_in_round)));
                        self.health.note_end(&silent.to_string(), Some(SILENT.into()));
                        // The wait has been pause enough.
                        if left_in_round == 1 && session.is_some() {
                            self.pauses = pauses(self.timeout);
                        }
                    }
                }
            }
            left_in_round = if next.is_some() { left_in_round - 1 } else { self.start_round(session.is_none()).await };
        }
    }

    fn turn(&self, address: &Address, left_in_round: usize) -> Turn {
        let beside_announced = self.hosts.iter().any(|(_, trust)| *trust != Trust::Given);
        Turn { is_given: is_given(&self.hosts, address), beside_announced, left_in_round }
    }

    /// First come all the given servers, and then all the announced ones. Either kind may be silent for good, so after
    /// that the two take turns. `tries` is how many have been made.
    fn next_server(&mut self, tries: usize) -> Option<Address> {
        let given = self.rotation.addresses().filter(|address| is_given(&self.hosts, address)).count();
        let wants_given = tries.checked_sub(self.rotation.len()).map_or(tries < given, |later| later % 2 == 0);
        self.rotation.next(Moment::now(), |address| is_given(&self.hosts, address) == wants_given)
    }

    /// Looks the names up again, and returns the number of servers. If it knows of any, it waits only briefly.
    async fn start_round(&mut self, for_new_session: bool) -> usize {
        self.hosts = self.servers.hosts();
        // Any ZooKeeper would give us a new session.
        for ((host, port), _) in self.hosts.extract_if(.., |(_, trust)| for_new_session && *trust == Trust::Unproved) {
            self.health.note_start(format!("the announced port {port} of {host}"), UNPROVED);
        }
        self.rotation.retain(|address| trust_in(&self.hosts, address.endpoint()).is_some());
        let hosts = self.hosts.iter().map(|(host, _)| host.clone());
        let mut hosts = Vec::from_iter(hosts.filter(|host| self.looking_up.insert(host.clone())));
        fastrand::shuffle(&mut hosts);
        // An address that a name no longer has is often silent, and would cost far more than this.
        let wait = if hosts.is_empty() { Duration::ZERO } else { longest_pause(self.timeout) / 2 };
        for host in hosts {
            self.health.note_start(format!("the name {}", host.0), "its lookup has not ended");
            self.lookups.push(self.network.resolve(&host.0, host.1).map(move |found| (host, found)).boxed_local());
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
            self.health.note_end(&format!("the name {}", host.0), found.as_ref().err().cloned());
            let host = (&*host.0, host.1);
            match found {
                Ok(_) if trust_in(&self.hosts, host).is_none() => {}
                Ok(found) => self.rotation.learn(host, found),
                Err(cause) => log!(debug, host = host.0, cause = cause.text, "a name has no address"),
            }
        }
    }

    fn connected(&mut self, address: Address, granted: Duration, sent: Moment) {
        log!(debug, ?address, "connected");
        self.rotation.shun(&address, Moment::default());
        (self.timeout, self.last) = (granted, Some((address, Moment::now())));
        self.last_handshake = Moment::now().since(sent);
        self.health.forget_attempts();
    }
}

fn trust_in(hosts: &[(Host, Trust)], endpoint: (&str, u16)) -> Option<Trust> {
    hosts.iter().find(|((host, port), _)| (&**host, *port) == endpoint).map(|(_, trust)| *trust)
}

fn is_given(hosts: &[(Host, Trust)], address: &Address) -> bool {
    trust_in(hosts, address.endpoint()) == Some(Trust::Given)
}

/// The server may be another ZooKeeper's. Until it takes our session, it gets no logins, and nothing it says is believed.
async fn attach_to_unproved(
    network: &dyn Network,
    address: Address,
    session: &SessionKey,
) -> Result<Box<dyn Connection>, Rejection> {
    let attached = async {
        network.vet(&address, session).await?;
        network.connect(address.clone(), Some(session.clone())).await
    };
    Err(Rejection::Unavailable(match attached.await {
        Ok(connection) if connection.session().id == session.id => return Ok(connection),
        Ok(_) | Err(Rejection::SessionGone) => "it does not know our session, and may be another ZooKeeper".into(),
        Err(Rejection::Refused(error)) => Cause::of(error),
        Err(Rejection::Unavailable(cause)) => cause,
    }))
}

/// Short enough that a holder finds a server that is back before its lease runs out.
pub(super) fn longest_pause(timeout: Duration) -> Duration {
    (timeout / 40).min(Duration::from_secs(1))
}

fn pauses(timeout: Duration) -> ExponentialBackoff {
    back_off(Duration::from_millis(50), longest_pause(timeout))
}
