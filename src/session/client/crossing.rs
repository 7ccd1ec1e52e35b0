//! Putting the replies to a handshake in the order that the client needs.
//!
//! The client sends its first SASL message, or its digests, right behind the connect request. It takes the first reply
//! for that to the connect request, and fails the handshake if it is not.
//!
//! A server on Netty, as every server with TLS is, can answer the login first. The thread that has made the session
//! leaves its reply in the queue of the socket's thread. If that thread is still reading, it goes on to the login,
//! and writes the answer to that at once. A server on NIO has one queue for all replies, so they never cross.

use std::io;

use futures_util::{AsyncRead, AsyncReadExt};

/// The most bytes that may come before the end of the connect reply. It leaves room for any Kerberos token.
const MOST_BYTES: usize = 128 << 10;

/// Reads up to the end of the connect reply. Returns that reply, followed by those that have overtaken it.
pub(super) async fn first_replies(server: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut replies = Vec::new();
    loop {
        let (start, mut length) = (replies.len(), [0; 4]);
        server.read_exact(&mut length).await?;
        replies.extend(length);
        let end = replies.len().saturating_add(u32::from_be_bytes(length) as usize);
        if end > MOST_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        replies.resize(end, 0);
        let body = &mut replies[start + length.len()..];
        server.read_exact(body).await?;
        // The connect reply starts with the protocol's version, which is 0. Any other starts with the number of its
        // request, which never is.
        if body.starts_with(&[0; 4]) {
            replies.rotate_left(start);
            return Ok(replies);
        }
    }
}

/// Whatever a server sends, each byte that is read is passed on, and the connect reply comes first.
#[cfg(fuzzing)]
pub(crate) fn fuzz_replies(sent: &[u8]) {
    let mut rest = sent;
    if let Ok(replies) = pollster::block_on(first_replies(&mut rest)) {
        assert_eq!((replies.len() + rest.len(), &replies[4..8]), (sent.len(), &[0; 4][..]));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::io::repeat;

    use super::*;

    const CONNECT: &[u8] = &[0, 0, 0, 5, 0, 0, 0, 0, 7];
    const SASL: &[u8] = &[0, 0, 0, 6, 0, 0, 0, 1, 8, 8];
    const DIGEST: &[u8] = &[0, 0, 0, 4, 255, 255, 255, 252];

    fn read(server: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, io::ErrorKind> {
        pollster::block_on(first_replies(server)).map_err(|error| error.kind())
    }

    #[test]
    fn the_connect_reply_comes_first_and_the_others_keep_their_order() {
        for sent in [[CONNECT, SASL, DIGEST], [SASL, CONNECT, DIGEST], [SASL, DIGEST, CONNECT]] {
            let mut rest = &*sent.concat();
            let first = read(&mut rest).unwrap();
            assert_eq!([&first, rest].concat(), [CONNECT, SASL, DIGEST].concat());
        }
    }

    #[test]
    fn what_has_no_connect_reply_is_an_error_however_long_it_is() {
        for mut short in [&[], SASL, &CONNECT[..8]] {
            assert_eq!(read(&mut short), Err(io::ErrorKind::UnexpectedEof));
        }
        for byte in [0, b'H', 255] {
            assert_eq!(read(&mut repeat(byte)), Err(io::ErrorKind::InvalidData));
        }
    }
}
