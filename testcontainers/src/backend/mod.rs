//! Where servers run, and how that is decided.

pub(crate) mod docker;
pub(crate) mod local;
pub(crate) mod port;

use std::env;
use std::net::SocketAddr;

use tokio::sync::OnceCell;

use crate::Builder;
use crate::error::{Error, Result};
use crate::shell::Shell;

const DEFAULT_IMAGE: &str = "zookeeper:3.9";

/// Where a server runs.
///
/// The first of these decides: [`Builder::backend`], [`Builder::image`], the variable
/// `ZKLOCK_TEST_BACKEND` (`docker` or `local`), the variable `ZKLOCK_TEST_IMAGE`. What they ask
/// for must exist. Without any of them the kit uses Docker if the image `zookeeper:3.9` is there
/// or can be pulled, and a local process otherwise.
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
    pub(crate) shell: tokio::sync::Mutex<Shell>,
    // Dropped after the shell, whose end it waits for.
    owner: Owner,
}

impl Host {
    pub(crate) fn container_id(&self) -> Option<String> {
        match &self.owner {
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
    Container(docker::Container),
    Process { _process: Box<local::Process> },
}

impl Platform {
    pub(crate) async fn choose(builder: &Builder) -> Result<Self> {
        let backend = match (builder.backend, &builder.image) {
            (Some(Backend::Local), Some(image)) => {
                return Err(Error::Invalid(format!(
                    "the local backend cannot run the image {image}; choose one of the two"
                )));
            }
            (Some(backend), _) => Some(backend),
            (None, Some(_)) => Some(Backend::Docker),
            (None, None) => backend_from_env()?,
        };
        let image = builder.image.clone().or(variable("ZKLOCK_TEST_IMAGE"));
        let in_docker = match backend {
            Some(backend) => backend == Backend::Docker,
            None => image.is_some() || default_image_is_usable().await,
        };
        let image = image.unwrap_or(DEFAULT_IMAGE.into());
        Ok(if in_docker { Self::Docker { image } } else { Self::Local })
    }

    pub(crate) async fn host(&self, secure: bool) -> Result<Host> {
        let host = match self {
            Self::Docker { image } => docker::host(image, secure).await?,
            Self::Local => local::host(secure).await?,
        };
        let supervisor = include_str!("../supervisor.sh");
        host.shell.lock().await.run(supervisor).await?;
        Ok(host)
    }
}

async fn default_image_is_usable() -> bool {
    static USABLE: OnceCell<bool> = OnceCell::const_new();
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
