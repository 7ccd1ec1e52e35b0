//! The server and namespace of a store, which its first contact fixes, and the credentials for them, which may change.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

use super::access::Access;
use super::kubeconfig::{Origin, Section, refuse};
use super::lease::is_label;
use super::plugin::{Credential, Plugin};
use crate::error::Error;
use crate::store::backend::Fault;
use crate::store::security::Security;
use crate::time::Moment;

/// How often the files are read again. A pod's token is replaced long before it expires.
const REREAD: Duration = Duration::from_secs(60);
/// The least time between two runs of a plug-in.
const PLUGIN_PAUSE: Duration = Duration::from_secs(1);

pub(in crate::store) struct Cluster {
    /// Empty, until the first contact, for that of the configuration.
    namespace: String,
    kubeconfig: Option<PathBuf>,
    pub(super) security: Security,
    /// What the first contact chose, and the last usable settings that it has had.
    fixed: Option<(Origin, Access)>,
    credential: Option<(Plugin, Credential)>,
    plugin_ran: Option<Moment>,
}

pub(super) struct Login {
    pub(super) access: Access,
    /// The URL of the namespace's Leases.
    pub(super) leases: Url,
    /// When to start on the next login.
    pub(super) due: Moment,
    pub(super) expires: Cell<Moment>,
    /// Whether it was made from scratch and has not yet been accepted. If it is refused, another would be too.
    pub(super) untried: Cell<bool>,
}

impl Cluster {
    pub(in crate::store) fn new(
        namespace: &str,
        kubeconfig: Option<PathBuf>,
        security: Security,
    ) -> Result<Self, Error> {
        let namespace = namespace.trim().trim_start_matches("kubernetes://").trim_end_matches('/');
        if !namespace.is_empty() && !is_label(namespace) {
            return Err(Error::invalid(
                "Kubernetes namespace",
                "it must have up to 63 lower-case letters, digits and hyphens",
            ));
        }
        security.check().and(security.check_for_pem_client())?;
        Ok(Self { namespace: namespace.into(), kubeconfig, security, fixed: None, credential: None, plugin_ran: None })
    }

    pub(in crate::store) fn name(&self) -> String {
        format!("kubernetes://{}", self.namespace)
    }

    /// Blocks on files and the plug-in. Unless it is `from_scratch`, the plug-in's last credential may serve again.
    pub(super) fn login(&mut self, from_scratch: bool) -> Result<Login, Fault> {
        let mut access = self.settings()?;
        let (mut due, mut expires) = (Moment(u64::MAX), Moment(u64::MAX));
        if let Some(plugin) = access.plugin.take() {
            let credential = self.credential(plugin, from_scratch)?;
            access.bear(&credential.token)?;
            (access.identity, due, expires) = (credential.identity.clone(), credential.due, credential.expires);
            access.client(&self.security).inspect_err(|_| self.credential = None)?;
        }
        let (mut leases, base) = (access.url.clone(), access.url.path().trim_end_matches('/'));
        leases.set_path(&format!("{base}/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace));
        let due = due.min(Moment::now() + REREAD);
        Ok(Login { access, leases, due, expires: expires.into(), untried: from_scratch.into() })
    }

    fn settings(&mut self) -> Result<Access, Fault> {
        let usable = |[cluster, user]: [Section; 2]| {
            let access = Access::new(&cluster, &user)?;
            access.client(&self.security).map(|_| access)
        };
        if let Some((origin, last)) = &mut self.fixed {
            // The files may be gone, half written, or about another server by now.
            if let Ok(new) = origin.read().and_then(usable)
                && (&new.server, &new.url) == (&last.server, &last.url)
            {
                *last = new;
            }
            return Ok(last.clone());
        }
        let mut namespace = self.namespace.clone();
        let (origin, sections) = Origin::choose(self.kubeconfig.as_deref(), &mut namespace)?;
        if !is_label(&namespace) {
            return Err(refuse("namespace", "is not a valid name"));
        }
        let access = usable(sections)?;
        (self.namespace, self.fixed) = (namespace, Some((origin, access.clone())));
        Ok(access)
    }

    fn credential(&mut self, plugin: Plugin, from_scratch: bool) -> Result<&Credential, Fault> {
        let credential = match self.credential.take() {
            Some((source, last)) if source == plugin && !from_scratch && Moment::now() < last.due => last,
            _ => {
                std::thread::sleep(
                    self.plugin_ran.map_or(Duration::ZERO, |ran| (ran + PLUGIN_PAUSE).since(Moment::now())),
                );
                let outcome = plugin.run();
                self.plugin_ran = Some(Moment::now());
                outcome?
            }
        };
        Ok(&self.credential.insert((plugin, credential)).1)
    }
}
