//! A locker's settings, and their limits.

use std::fmt;
use std::time::Duration;

use super::Acl;
use crate::error::Error;

/// Bytes. Every contender's node carries the identity, and `participants` reads them all.
const LONGEST_IDENTITY: usize = 4096;
/// Bytes. A request over about 1 MB drops the connection instead of failing.
const LONGEST_SETTING: usize = 64 * 1024;
/// What a digest adds to its user's name: a colon and a SHA-256 in Base64. The default hash is shorter.
const HASH_BYTES: usize = 45;
/// Allowed for a Kerberos principal or a certificate's subject, since only the server knows their final form.
///
/// A server reads back twice the size that we let a transaction have. That covers longer hashes and names.
#[cfg(any(feature = "kerberos", feature = "tls"))]
const NAME_BYTES: usize = 512;

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) session_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) identity: String,
    pub(crate) digests: Vec<Digest>,
    #[cfg(feature = "sasl")]
    pub(crate) sasl: Option<Sasl>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<crate::Tls>,
    /// If this or the next is empty, such nodes inherit the ACL of the node above them.
    pub(crate) node_acl: Vec<Acl>,
    pub(crate) parent_acl: Vec<Acl>,
    pub(crate) container_parents: bool,
    pub(crate) create_chroot: bool,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux shows whose a socket is"))]
    pub(crate) tcp_nodelay: bool,
}

#[derive(Clone)]
pub(crate) struct Digest {
    pub(crate) user: String,
    pub(crate) password: String,
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digest").finish_non_exhaustive()
    }
}

#[cfg(feature = "sasl")]
#[derive(Debug, Clone)]
pub(crate) enum Sasl {
    DigestMd5(Digest),
    #[cfg(feature = "kerberos")]
    Kerberos(super::Principal),
}

#[cfg(feature = "sasl")]
impl Sasl {
    #[allow(unused_variables, reason = "only Kerberos uses the host")]
    pub(super) fn options(&self, host: &str) -> zookeeper_client::SaslOptions {
        match self.clone() {
            Self::DigestMd5(Digest { user, password }) => {
                zookeeper_client::SaslOptions::digest_md5(user, password).into()
            }
            #[cfg(feature = "kerberos")]
            Self::Kerberos(service) => service.options(host),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            session_timeout: Duration::from_secs(20),
            connect_timeout: Duration::from_secs(10),
            identity: format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id()),
            digests: Vec::new(),
            #[cfg(feature = "sasl")]
            sasl: None,
            #[cfg(feature = "tls")]
            tls: None,
            node_acl: Vec::new(),
            parent_acl: Vec::new(),
            container_parents: false,
            create_chroot: true,
            tcp_nodelay: true,
        }
    }
}

impl Config {
    /// The bytes of `acl` in each node. A server replaces an entry for the creator with one for each identity.
    pub(super) fn stored_size(&self, acl: &[Acl]) -> usize {
        let creator = self.identities_size();
        acl.iter().map(|entry| entry.size(creator)).sum()
    }

    pub(super) fn uses_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Whether a handshake carries a password, or something that is made from a secret. A certificate is public.
    pub(super) fn has_logins(&self) -> bool {
        #[cfg(feature = "sasl")]
        if self.sasl.is_some() {
            return true;
        }
        !self.digests.is_empty()
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.identities_size() > 0
    }

    /// The bytes of one ACL entry for each of the locker's identities.
    fn identities_size(&self) -> usize {
        let digests = self.digests.iter().map(|digest| Acl::size_of("digest", digest.user.len() + HASH_BYTES));
        #[cfg(feature = "sasl")]
        let digests = digests.chain(self.sasl.iter().map(|sasl| match sasl {
            Sasl::DigestMd5(login) => Acl::size_of("sasl", login.user.len()),
            #[cfg(feature = "kerberos")]
            Sasl::Kerberos(_) => Acl::size_of("sasl", NAME_BYTES),
        }));
        #[cfg(feature = "tls")]
        let digests =
            digests.chain(self.tls.iter().filter(|tls| tls.has_identity()).map(|_| Acl::size_of("x509", NAME_BYTES)));
        digests.sum()
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let require = |ok: bool, what: &str, cause: &str| if ok { Ok(()) } else { Err(Error::invalid(what, cause)) };
        let fits = |what: &str, size: usize, limit: usize| {
            require(size <= limit, what, &format!("it has {size} bytes, and the limit is {limit}"))
        };
        let timeouts = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
        require(timeouts.contains(&self.session_timeout), "session timeout", "it must be from 100 ms to 24 hours")?;
        require(!self.connect_timeout.is_zero(), "connect timeout", "it must be more than zero")?;
        fits("identity", self.identity.len(), LONGEST_IDENTITY)?;
        for Digest { user, .. } in &self.digests {
            require(!user.is_empty() && !user.contains(':'), "digest user", "it must be a name without ':'")?;
        }
        // A follower sends them along with every write.
        let credentials = self.digests.iter().map(|digest| digest.user.len() + digest.password.len()).sum();
        fits("digest credentials", credentials, LONGEST_SETTING)?;
        #[cfg(feature = "sasl")]
        match &self.sasl {
            Some(Sasl::DigestMd5(Digest { user, .. })) => {
                // The client puts the name between quotes as it is.
                let plain = !user.is_empty() && !user.contains(['"', '\\']);
                require(plain, "SASL user", "it must be a name without quotes or backslashes")?;
                fits("SASL user", user.len(), 1024)?;
            }
            #[cfg(feature = "kerberos")]
            Some(Sasl::Kerberos(service)) => service.validate()?,
            None => {}
        }
        for acl in [&self.node_acl, &self.parent_acl] {
            fits("ACL", self.stored_size(acl), LONGEST_SETTING)?;
        }
        Ok(())
    }
}
