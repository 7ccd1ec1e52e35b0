//! ZooKeeper as an ordinary testcontainers image.

use std::borrow::Cow;

use testcontainers::core::{CmdWaitFor, ContainerPort, ContainerState, ExecCommand, WaitFor};
use testcontainers::{Image, TestcontainersError};

use crate::backend::default_image;
use crate::backend::docker::{CLIENT_PORT, name_and_tag};

/// The port opens some time before the server serves, and the images log different things.
const UNTIL_SERVING: &str = "for _ in $(seq 600); do
    (exec 3<>/dev/tcp/127.0.0.1/2181 && echo srvr >&3 && timeout 2 grep -q ^Mode <&3) 2>/dev/null && exit; sleep 0.2
done; exit 1";

/// One server, for testcontainers' `AsyncRunner` and `SyncRunner`. Once `start` returns, it serves.
///
/// The image is `ZKLOCK_TEST_IMAGE`, or else `zookeeper:3.9`. Change it, and the official image's `ZOO_*`
/// variables, through `ImageExt`. To kill, pause or slow the server, use a [`ZooKeeper`](crate::ZooKeeper) instead.
///
/// ```no_run
/// use zklock_testcontainers::ZooKeeperImage;
/// use zklock_testcontainers::testcontainers::runners::AsyncRunner;
///
/// # async fn test() -> Result<(), Box<dyn std::error::Error>> {
/// let container = ZooKeeperImage::default().start().await?;
/// let servers = format!("127.0.0.1:{}", container.get_host_port_ipv4(ZooKeeperImage::PORT).await?);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct ZooKeeperImage {
    image: String,
}

impl ZooKeeperImage {
    /// The port for clients, inside the container.
    pub const PORT: ContainerPort = ContainerPort::Tcp(CLIENT_PORT);
}

impl Default for ZooKeeperImage {
    fn default() -> Self {
        Self { image: default_image() }
    }
}

impl Image for ZooKeeperImage {
    fn name(&self) -> &str {
        name_and_tag(&self.image).0
    }

    fn tag(&self) -> &str {
        name_and_tag(&self.image).1
    }

    fn ready_conditions(&self) -> Vec<WaitFor> {
        Vec::new()
    }

    fn env_vars(&self) -> impl IntoIterator<Item = (impl Into<Cow<'_, str>>, impl Into<Cow<'_, str>>)> {
        [("ZOO_ADMINSERVER_ENABLED", "false"), ("ZOO_MAX_CLIENT_CNXNS", "0"), ("ZOO_4LW_COMMANDS_WHITELIST", "*")]
    }

    fn expose_ports(&self) -> &[ContainerPort] {
        &[Self::PORT]
    }

    fn exec_after_start(&self, _: ContainerState) -> Result<Vec<ExecCommand>, TestcontainersError> {
        Ok(vec![ExecCommand::new(["bash", "-c", UNTIL_SERVING]).with_cmd_ready_condition(CmdWaitFor::exit_code(0))])
    }
}
