//! Where servers run, and how that is decided.

#[cfg(feature = "docker")]
pub(crate) mod docker;
pub(crate) mod local;
pub(crate) mod port;

use std::env;
use std::net::SocketAddr;

use crate::Builder;
use crate::error::{Error, Result};
use crate::shell::Shell;

const DEFAULT_IMAGE: &str = "zookeeper:3.9";

/// Where a server runs.
///
/// The first of these decides: [`Builder::backend`], [`Builder::image`] or [`Builder::network`], the variable
/// `ZKLOCK_TEST_BACKEND` (`docker` or `local`), the variable `ZKLOCK_TEST_IMAGE`. What they ask
/// for must exist. Without any of them the kit uses Docker if the image `zookeeper:3.9` is there
/// or can be pulled, and a local process otherwise. Docker needs the default cargo feature `docker`.
///
/// The kit makes that choice once per process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A container on this machine's Docker engine.
    Docker,
    /// A Java process, from `ZOOKEEPER_HOME` or else from Debian's `libzookeeper-java`.
    Local,
}

/// A decided backend.
pub(crate) enum Platform {
    Docker { image: String },
    Local,
}

/// A place that is ready to run one server.
pub(crate) struct Host {
    /// The directory that holds `conf`, `data`, `datalog` and `logs`, as the server sees it.
    pub(crate) root: String,
    pub(crate) client: Port,
    pub(crate) secure: Option<Port>,
    /// Its address for other containers, if it has joined the user's network.
    pub(crate) in_network: Option<String>,
    pub(crate) shell: tokio::sync::Mutex<Shell>,
    // Dropped after the shell, whose end it waits for.
    owner: Owner,
}

impl Host {
    pub(crate) fn network_addr(&self) -> Result<&str> {
        self.in_network
            .as_deref()
            .ok_or_else(|| Error::Invalid("this server is in no network of yours; start it with network(name)".into()))
    }

    pub(crate) fn container_id(&self) -> Option<String> {
        match &self.owner {
            #[cfg(feature = "docker")]
            Owner::Container(container) => Some(container.id.clone()),
            Owner::Process { .. } => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    /// What the server binds.
    pub(crate) inside: SocketAddr,
    /// What clients connect to.
    pub(crate) outside: SocketAddr,
}

/// Removes the server and its files when dropped.
enum Owner {
    #[cfg(feature = "docker")]
    Container(docker::Container),
    Process {
        _process: Box<local::Process>,
    },
}

impl Platform {
    pub(crate) async fn choose(builder: &Builder) -> Result<Self> {
        let backend = match (builder.backend, &builder.image) {
            (Some(Backend::Local), Some(image)) => {
                return Err(Error::Invalid(format!(
                    "the local backend cannot run the image {image}; choose one of the two"
                )));
            }
            (Some(Backend::Local), _) if builder.network.is_some() => {
                return Err(Error::Invalid(
                    "a local server cannot join a Docker network; choose one of the two".into(),
                ));
            }
            (Some(backend), _) => Some(backend),
            (None, _) if builder.network.is_some() => Some(Backend::Docker),
            (None, Some(_)) => Some(Backend::Docker),
            (None, None) => backend_from_env()?,
        };
        let image = builder.image.clone().or(variable("ZKLOCK_TEST_IMAGE"));
        let in_docker = match backend {
            Some(backend) => backend == Backend::Docker,
            None => image.is_some() || default_image_is_usable().await,
        };
        let image = image.unwrap_or_else(default_image);
        Ok(if in_docker { Self::Docker { image } } else { Self::Local })
    }

    pub(crate) async fn host(&self, builder: &Builder) -> Result<Host> {
        let host = match self {
            #[cfg(feature = "docker")]
            Self::Docker { image } => docker::host(image, builder).await?,
            #[cfg(not(feature = "docker"))]
            Self::Docker { image } => {
                return Err(Error::Invalid(format!(
                    "cannot run {image}, since zklock-testcontainers was built without its feature `docker`; \
                 turn that on, or ask for a local server"
                )));
            }
            Self::Local => local::host(builder.secure).await?,
        };
        let supervisor = include_str!("../supervisor.sh");
        host.shell.lock().await.run(supervisor).await?;
        Ok(host)
    }
}

pub(crate) fn default_image() -> String {
    variable("ZKLOCK_TEST_IMAGE").unwrap_or(DEFAULT_IMAGE.into())
}

#[cfg(not(feature = "docker"))]
async fn default_image_is_usable() -> bool {
    false
}

#[cfg(feature = "docker")]
async fn default_image_is_usable() -> bool {
    static USABLE: tokio::sync::OnceCell<bool> = tokio::sync::OnceCell::const_new();
    *USABLE.get_or_init(|| docker::obtain(DEFAULT_IMAGE)).await
}

fn backend_from_env() -> Result<Option<Backend>> {
    match variable("ZKLOCK_TEST_BACKEND").as_deref() {
        None => Ok(None),
        Some("docker") => Ok(Some(Backend::Docker)),
        Some("local") => Ok(Some(Backend::Local)),
        Some(other) => {
            Err(Error::Invalid(format!("ZKLOCK_TEST_BACKEND is {other:?}; set it to docker or local, or unset it")))
        }
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}
