//! Built against the released library, whose command has neither other stores nor multi-locks.
//!
//! Arguments: the kind of lock, its path, and the servers. It waits for the lock, prints its token, and
//! holds it until its input ends.

use std::time::Duration;

use zklock::store::Store;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [kind, path, servers @ ..] = &arguments[..] else { return Err("too few arguments".into()) };
    let builder = Store::builder().restart_delay(Duration::ZERO);
    pollster::block_on(async {
        let guard = match &**kind {
            "Etcd" => builder.etcd(&servers[0])?.mutex(path)?.lock().await?,
            "Redis" => builder.redis(&servers[0])?.mutex(path)?.lock().await?,
            "Redlock" => builder.redlock(servers)?.mutex(path)?.lock().await?,
            "Postgres" => builder.postgres(&servers[0])?.mutex(path)?.lock().await?,
            #[cfg(feature = "consul")]
            "Consul" => builder.consul(&servers[0])?.mutex(path)?.lock().await?,
            #[cfg(feature = "kubernetes")]
            "Kubernetes" => builder.kubeconfig(&servers[0]).kubernetes("default")?.mutex(path)?.lock().await?,
            _ => zklock::Locker::connect(&servers[0]).await?.multi_lock([path, &format!("{path}-more")])?.lock().await?,
        };
        println!("{}", guard.token());
        std::io::read_to_string(std::io::stdin())?;
        Ok(guard.unlock().await?)
    })
}
