//! What happens when a server offers TLS.

use std::io;

use futures_util::future::BoxFuture;
use tokio_postgres::Socket;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::error::Cause;

type Connect = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;
type Stream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

/// The settings for TLS, or why there are none. Without them it still asks the server for TLS, and fails if that
/// is offered. The client's `NoTls` would not ask, and so send in clear a password that `psql` encrypts.
#[derive(Clone)]
pub(in crate::store::postgres) struct Tls<T = MakeRustlsConnect>(pub(super) Result<T, Cause>);

impl MakeTlsConnect<Socket> for Tls {
    type Stream = Stream;
    type TlsConnect = Tls<Connect>;
    type Error = std::convert::Infallible;

    fn make_tls_connect(&mut self, host: &str) -> Result<Tls<Connect>, Self::Error> {
        Ok(Tls(match &mut self.0 {
            Ok(tls) => Ok(MakeTlsConnect::<Socket>::make_tls_connect(tls, host)?),
            Err(cause) => Err(cause.clone()),
        }))
    }
}

impl TlsConnect<Socket> for Tls<Connect> {
    type Stream = Stream;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Stream>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async { self.0.map_err(|cause| io::Error::other(cause.text))?.connect(socket).await })
    }
}
