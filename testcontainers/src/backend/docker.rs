//! Servers in containers.
//!
//! The server is a child of a shell inside its container, so killing and restarting it keeps the
//! published ports. The container lives as long as that shell, and the engine then removes it.

use std::fmt::Display;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use testcontainers::bollard::Docker;
use testcontainers::bollard::exec::{CreateExecOptions, StartExecResults};
use testcontainers::bollard::models::PortBinding;
use testcontainers::bollard::query_parameters::CreateImageOptionsBuilder;
use testcontainers::core::IntoContainerPort;
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, GenericImage, ImageExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use super::{Host, Owner, Port};
use crate::Builder;
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::shell::Shell;

pub(crate) const CLIENT_PORT: u16 = 2181;
const SECURE_PORT: u16 = 2281;

/// The container's main process: waits a minute for the shell to come, then for it to go.
const KEEP_ALIVE: &str = r#"
    for _ in $(seq 60); do [ -s /tmp/shell.pid ] || sleep 1; done
    exec tail --pid="$(cat /tmp/shell.pid)" -f /dev/null"#;

const SETUP: &str = r#"
    echo $$ >/tmp/shell.pid
    root=
    cleanup() { :; }
    launch() {
        export JMXDISABLE=true SERVER_JVMFLAGS=@/conf/jvm.args
        exec /docker-entrypoint.sh zkServer.sh start-foreground
    }"#;

pub(crate) struct Container {
    pub(crate) id: String,
    handle: Option<Box<ContainerAsync<GenericImage>>>,
}

impl Drop for Container {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            let _ = block_on(async { handle.rm().await.map_err(failed("remove the container")) });
        }
    }
}

/// Marks what the kit creates with the id of the process that owns it.
pub(crate) fn label() -> (String, String) {
    ("zklock-testcontainers".into(), std::process::id().to_string())
}

pub(crate) fn failed<E: Display>(action: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error::Docker(format!("cannot {action}: {error}"))
}

pub(crate) async fn engine() -> Result<Docker> {
    let engine = docker_client_instance().await;
    engine.map_err(failed("reach the engine"))
}

/// Whether an engine answers and has `image`, if need be after pulling it.
pub(super) async fn obtain(image: &str) -> bool {
    let connect = async {
        let engine = engine().await.ok()?;
        engine.ping().await.ok()?;
        Some(engine)
    };
    let Ok(Some(engine)) = timeout(Duration::from_secs(5), connect).await else {
        return false;
    };
    if engine.inspect_image(image).await.is_ok() {
        return true;
    }
    let options = CreateImageOptionsBuilder::new().from_image(image).build();
    let mut progress = engine.create_image(Some(options), None, None);
    // An unreachable registry is given up on quickly; a download under way gets time.
    let mut patience = Duration::from_secs(10);
    while let Ok(Some(Ok(_))) = timeout(patience, progress.next()).await {
        patience = Duration::from_secs(120);
    }
    engine.inspect_image(image).await.is_ok()
}

pub(crate) fn name_and_tag(image: &str) -> (&str, &str) {
    image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((image, "latest"))
}

pub(super) async fn host(image: &str, builder: &Builder) -> Result<Host> {
    let (engine, secure, (name, tag)) = (engine().await?, builder.secure, name_and_tag(image));
    let mut request = GenericImage::new(name, tag)
        .with_exposed_port(CLIENT_PORT.tcp())
        .with_exposed_port(SECURE_PORT.tcp())
        .with_entrypoint("sh")
        .with_cmd(["-c", KEEP_ALIVE])
        .with_labels([label()])
        .with_host_config_modifier(move |config| {
            let loopback = PortBinding { host_ip: Some(Ipv4Addr::LOCALHOST.to_string()), host_port: None };
            let ports = [CLIENT_PORT].into_iter().chain(secure.then_some(SECURE_PORT));
            let bindings = ports.map(|port| (format!("{port}/tcp"), Some(vec![loopback.clone()])));
            config.port_bindings = Some(bindings.collect());
            config.publish_all_ports = Some(false);
            config.auto_remove = Some(true);
        });
    let mut in_network = None;
    if let Some(network) = &builder.network {
        let name = format!("zookeeper-{:012x}", fastrand::u64(..1 << 48));
        in_network = Some(format!("{name}:{CLIENT_PORT}"));
        request = request.with_network(network).with_container_name(name);
    }
    let handle = request.start().await.map_err(failed(format!("run the image {image}")))?;

    let client = published(&handle, CLIENT_PORT).await?;
    let secure = match secure {
        true => Some(published(&handle, SECURE_PORT).await?),
        false => None,
    };
    let container = Container { id: handle.id().to_owned(), handle: Some(Box::new(handle)) };
    let mut shell = attach_shell(&engine, &container.id).await?;
    shell.run(SETUP).await?;
    Ok(Host {
        root: String::new(),
        client,
        secure,
        in_network,
        shell: shell.into(),
        owner: Owner::Container(container),
    })
}

async fn published(container: &ContainerAsync<GenericImage>, port: u16) -> Result<Port> {
    let outside = container.get_host_port_ipv4(port).await;
    let outside = outside.map_err(failed("find the published port"))?;
    Ok(Port { inside: (Ipv4Addr::UNSPECIFIED, port).into(), outside: (Ipv4Addr::LOCALHOST, outside).into() })
}

async fn attach_shell(engine: &Docker, container: &str) -> Result<Shell> {
    let action = "run a shell in the container";
    let options = CreateExecOptions {
        cmd: Some(vec!["sh"]),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        ..Default::default()
    };
    let exec = engine.create_exec(container, options).await;
    let started = engine.start_exec(&exec.map_err(failed(action))?.id, None).await;
    match started.map_err(failed(action))? {
        StartExecResults::Attached { input, output } => {
            let output = output.map_ok(|o| o.into_bytes()).map_err(io::Error::other);
            Ok(Shell::new(input, StreamReader::new(output)))
        }
        StartExecResults::Detached => Err(failed(action)("the engine did not attach to it")),
    }
}
